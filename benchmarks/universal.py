"""Universal perturbations at linf 10/255, judged on images that they were not fitted on.

python benchmarks/universal.py SHARED [--only TEXT] [--scouting 0]
"""

from common import Materials, parser, row, timed

import feint

RESNET, INCEPTION, CIFAR = "timm:resnet50.tv_in1k", "timm:inception_v3.tv_in1k", "cifar10_resnet20"
CASES = [(CIFAR, method, None) for method in ("uan", "gap", "nag", "sga", "uap")]
CASES += [(CIFAR, "uan", 0), (RESNET, "sga", None), (RESNET, "uan", None), (INCEPTION, "uan", None)]

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=[""], help="the cases whose 'MODEL METHOD' has one of these")
    options.add_argument("--scouting", type=float, default=feint.universals.SGA().scouting)
    arguments = options.parse_args()
    materials = Materials(arguments)
    row("Model", "Method", "Fooled", "By noise", "Clean accuracy", "Perturbed", "On target", "Seconds", header=True)
    for name, method, target in CASES:
        if any(text in f"{name} {method}" for text in arguments.only):
            fitting, judging = ((5000, 1000), (1000, 0)) if name == CIFAR else ((500, 0), (500, 500))
            (model, x, y), test = materials.problem(name, *fitting), materials.problem(name, *judging)[1:]
            chosen = feint.universals.METHODS[method](scouting=arguments.scouting)
            found, seconds = timed(feint.universal, model, x, y, chosen, eps=10 / 255, target=target, test=test)
            assert found.perturbation.abs().max() <= 10 / 255 + 1e-8
            verdict = found.verdicts[0]
            shares = found.fooling_rate, verdict.noise.fooling_rate, verdict.clean_accuracy, verdict.perturbed.accuracy
            cells = ("" if share is None else f"{share:.1%}" for share in (*shares, verdict.perturbed.target_rate))
            row(name, method, *cells, f"{seconds:.0f}")
