"""How much each attack and the audit must find on demo:adversarial, and for how many passes.

The images of a row are those of demo:fashion on which the method does well with any seed, and a weakened copy
of it does not: one without its main loop, its step rule, its acceptance test, its other rivals and so on.
Each limit lies a little above the worst of nine seeds, which also leaves room for another processor's rounding.
"""

import pytest

import feint
from feint.attacks import ATTACKS, TREMBA

# Two images that nothing here breaks, so that the cost of giving up counts too.
STURDY = [2, 3]

# Method, norm, eps, query budget, images, most survivors, most passes.
WITHIN_A_BOUND = [
    ("fgsm", "linf", 0.1, None, "44 57 86 124 166 195 230 258 281 285 289 311", 1, 62),
    ("bim", "linf", 0.1, None, "31 65 105 146 157 206 254 259 262 301 329 336", 1, 260),
    ("pgd", "linf", 0.1, None, "28 33 60 65 84 104 145 176 190 218 221 257", 3, 760),
    ("pgd", "l2", 1.5, None, "60 110 145 186 277 305 356 391 394 433 439 466", 3, 790),
    ("apgd", "linf", 0.1, None, "95 145 168 213 224 246 277 300 341 366 380 443", 5, 2100),
    ("apgd", "l2", 1.5, None, "16 34 72 85 123 142 144 262 269 428 429 436", 5, 1800),
    ("apgd", "l1", 10, None, "65 84 104 111 123 148 207 208 254 427 451 487", 5, 1800),
    ("ada-fgsm", "linf", 0.1, None, "47 96 146 228 238 254 329 355 365 370 371 410", 1, 350),
    ("mi-fgsm", "linf", 0.1, None, "7 11 14 32 52 61 63 71 90 197 266 466", 1, 220),
    ("gradcam", "linf", 0.2, None, "8 162 215 259 337 340 342 361 450 451 480 499", 1, 480),
    ("square", "linf", 0.12, 400, "0 35 44 52 57 61 63 84 96 112 120 124 160 164 183 188", 3, 2400),
    ("square", "l2", 2.5, 400, "9 14 27 47 62 70 90 106 117 124 162 171 178 182 185 197", 3, 2800),
    ("sparse-rs", "l0", 12, 400, "32 52 70 85 96 106 111 112 129 156 157 158 184 186 190 195", 6, 5400),
    ("sparse-rs", "l1", 12, 400, "32 79 91 96 100 106 124 132 154 156 157 177 183 186 187 195", 3, 4300),
    ("one-pixel", "l0", 10, 600, "10 11 21 26 44 46 50 73 101 135 136 139 149 167 183 198", 6, 7200),
    ("ppba", "l2", 2.5, 400, "15 31 32 47 60 62 65 71 91 102 111 118 120 130 144 157", 3, 5500),
    ("tremba", "linf", 0.15, 300, "9 33 36 37 71 102 111 132 146 168 176 177 184 187 188 194", 3, 3000),
    ("dga:explanation=none", "linf", 0.2, 600, "4 14 33 36 38 54 97 101 102 106 108 110", 6, 7700),
    ("audit", "linf", 0.1, None, "16 38 82 85 138 168 196 210 277 292 353 383", 1, 29000),
    ("audit", "l2", 1.5, None, "13 39 82 83 108 201 223 234 274 291 395 398", 1, 13000),
    ("audit", "l1", 10, None, "16 174 185 235 242 256 257 264 274 295 296 297", 2, 14000),
    ("audit", "l0", 6, None, "27 32 60 102 157 162 177 224 238 248 278 284", 2, 6000),
    ("audit from scores", "linf", 0.12, 400, "9 36 47 65 100 111 128 132 146 164 177 184", 2, 3900),
    ("audit from scores", "l0", 12, 400, "0 4 8 10 14 22 37 52 54 86 104 112", 1, 3100),
    ("audit from labels", "linf", 0.15, 400, "8 10 11 21 32 33 37 47 65 95 123 144", 1, 2400),
]

# Method, norm, query budget, images, largest geometric mean of the distances, most passes.
SMALLEST = [
    ("deepfool", "l2", None, "16 20 22 109 110 115 130 145", 1.79, 170),
    ("deepfool", "linf", None, "11 16 81 115 126 143 145 148", 0.172, 170),
    ("superdeepfool", "l2", None, "5 19 56 73 81 83 88 148", 1.94, 520),
    ("lbfgs", "l2", None, "27 39 53 54 56 69 85 86", 1.34, 2000),
    ("cw", "l2", None, "30 33 36 39 58 69 73 83", 1.66, 1800),
    ("cw:steps=15:searches=8", "l2", None, "2 5 9 30 58", 1.93, 1600),
    ("fmn", "linf", None, "20 27 28 31 33 53 71 99", 0.105, 1200),
    ("fmn", "l2", None, "4 9 28 39 53 69 72 73", 1.21, 1100),
    ("fmn", "l1", None, "18 31 32 34 39 50 78 93", 8.01, 1100),
    ("fmn", "l0", None, "28 31 34 58 69 79 90 95", 23.1, 1200),
    ("sigma-zero", "l0", None, "1 28 31 32 60 61 84 97", 11.5, 1300),
    ("jsma", "l0", None, "35 38 50 56 73 83 85 96", 28.2, 560),
    ("boundary", "l2", 1000, "10 15 21 24 27 32 34 43", 1.1, 8100),
    ("hopskipjump", "l2", 1000, "5 16 18 20 26 32 33 41", 3.03, 8100),
    ("hopskipjump", "linf", 1000, "1 10 16 20 26 30 34 45", 0.186, 8100),
    ("cgba", "l2", 1000, "3 8 16 21 22 26 36 41", 1.64, 8100),
    ("rays", "linf", 500, "18 21 26 30 43 44 56 58", 0.054, 4100),
    ("audit", "linf", None, "7 16 38 41", 0.0983, 4300),
    ("audit", "l2", None, "11 38 39 46", 1.04, 3900),
    ("audit from labels", "l2", 600, "10 15 32 43 45 47", 0.761, 3700),
]


def load(name):
    return feint.load_model(name, device="cpu", precision="full")


@pytest.fixture(scope="module")
def search(fashion):
    model, (images, labels) = load("demo:adversarial"), fashion

    def run(method, rows, seed=0, **threat):
        problem, options = (model, images[rows], labels[rows]), {"seed": seed, "indices": rows, **threat}
        if method.startswith("audit"):
            return feint.audit(*problem, access=method.partition(" from ")[2] or "gradients", **options)
        if method == "tremba":
            generator = feint.train_generator(load("demo:standard"), images[-64:], labels[-64:], eps=0.15, steps=10)
            return feint.attack(*problem, TREMBA(generator=generator), **options)
        return feint.attack(*problem, method, **options)

    return run


def numbers(text):
    return [int(word) for word in text.split()]


def cost(result):
    return (result.queries + result.gradients + result.checks).sum().item()


def named(table):
    return [pytest.param(*row, id=f"{row[0]}-{row[1]}") for row in table]


def test_every_attack_has_a_row():
    assert {row[0].partition(":")[0] for row in WITHIN_A_BOUND + SMALLEST} >= set(ATTACKS)


@pytest.mark.parametrize(("method", "norm", "eps", "queries", "images", "most", "passes"), named(WITHIN_A_BOUND))
def test_survivors(search, method, norm, eps, queries, images, most, passes):
    result = search(method, numbers(images) + STURDY, norm=norm, eps=eps, queries=queries)
    assert result.correct.all()
    assert (~result.success[: -len(STURDY)]).sum() <= most
    assert cost(result) <= passes


@pytest.mark.parametrize(("method", "norm", "queries", "images", "largest", "passes"), named(SMALLEST))
def test_distance(search, method, norm, queries, images, largest, passes):
    result = search(method, numbers(images), norm=norm, queries=queries)
    assert result.correct.all() and result.success.all()
    assert result.distance.log().mean().exp() <= largest
    assert cost(result) <= passes
