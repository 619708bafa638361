from feint.cli.main import run

run()
