import feint
from feint.attacks import TREMBA
from feint.generators.autoencoder import Autoencoder


def test_a_generator_is_trained_saved_and_searched(cli, demo_model, fashion):
    words = "generator", "demo:standard", "demo:fashion", "--eps", 0.1, "--out", "g.safetensors"
    assert cli(*words, "--steps", 400)[0] == 0
    assert "exists already" in cli(*words)[1]
    trained = Autoencoder.load("g.safetensors")
    before, after = (
        feint.attack(demo_model, *fashion, TREMBA(generator=generator), eps=0.1, queries=1).success_rate
        for generator in (Autoencoder(trained.spec), "g.safetensors")
    )
    assert after > 2 * before
    words = "attack", "demo:standard", "demo:fashion", "-a", "tremba", "--eps", 0.1, "--limit", 10, "--queries", 20
    assert cli(*words, "--generator", "g.safetensors")[0] == 0
    assert "needs a trained generator" in cli(*words)[1]
    assert "not a generator" in cli(*words, "--generator", feint.demo.MODELS["standard"] / "model.safetensors")[1]
