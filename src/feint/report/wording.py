"""The sentences that the report and the terminal share."""

from feint.runs.schema import Recipe, StoredResult

NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}


def format_eps(eps: float) -> str:
    """0.03137... as 8/255, and 0.2 as 0.2."""
    levels = eps * 255
    is_fraction = abs(levels - round(levels, 1)) < 1e-5 and abs(eps - round(eps, 4)) > 1e-7 and round(levels, 1) > 0
    return f"{round(levels, 1):g}/255" if is_fraction else f"{eps:.4g}"


def percent(share: float) -> str:
    """Never rounds to all or nothing unless it is."""
    return f"{share:.2%}" if 0 < min(share, 1 - share) < 0.001 else f"{share:.1%}"


def threat(recipe: Recipe) -> str:
    norm = NORM_NAMES.get(recipe.norm, recipe.norm)
    return f"{norm} ≤ {format_eps(recipe.eps[-1])}" if recipe.eps else norm


def verdict(result: StoredResult) -> str:
    recipe = result.recipe
    images = f"{result.images:,} image{'s' * (result.images != 1)}"
    attacker = "the worst perturbation found" if recipe.command == "audit" else recipe.attack
    if recipe.target is not None:
        attacker = f"targeted {attacker}"
    if not recipe.eps:
        if result.median_distance is None:
            standing = percent(result.robust_accuracy)
            return f"No median distance was found in {threat(result.recipe)}: {standing} of {images} kept their class."
        return (
            f"Half of the attacked images are fooled by a change of {result.median_distance:.3g} or less in "
            f"{threat(result.recipe)}; clean accuracy is {percent(result.clean_accuracy)} on {images}."
        )
    low, high = map(percent, result.interval)
    robust = f"{percent(result.robust_accuracy)} (95% interval {low} to {high})"
    if not result.labelled:
        return f"Under {attacker} at {threat(result.recipe)}, the model keeps its own answer on {robust} of {images}."
    verb = "falls from" if result.robust_accuracy < result.clean_accuracy else "goes from"
    clean = percent(result.clean_accuracy)
    proof = f" At least {percent(proven)} is proven." if (proven := result.curve[-1].certified) else ""
    return f"Under {attacker} at {threat(result.recipe)}, accuracy on {images} {verb} {clean} to {robust}.{proof}"


def facts(result: StoredResult) -> list[tuple[str, str]]:
    """The few figures that go beside the verdict."""
    rows = [("Clean accuracy", percent(result.clean_accuracy))] if result.labelled else []
    if result.recipe.eps:
        name = "Robust accuracy" if result.recipe.command == "audit" else "Accuracy under attack"
        rows.append((name if result.labelled else "Answers kept", percent(result.robust_accuracy)))
        if (proven := result.curve[-1].certified) is not None:
            rows.append(("Certified", percent(proven)))
    if result.median_distance is not None:
        rows.append((f"Median {threat(result.recipe)} distance", f"{result.median_distance:.4g}"))
    if result.rho_adv is not None:
        rows.append(("rho_adv", f"{result.rho_adv:.3g}"))
    attacked = result.statuses["broken"] + result.statuses["survived"] + result.not_judged
    name = "Broken" if result.recipe.target is None else "Sent to the target"
    rows.append((name, f"{result.statuses['broken']:,} of {attacked:,}"))
    if result.not_judged:
        rows.append(("Not judged", f"{result.not_judged:,}"))
    if result.access != "gradients":
        rows.append(("Access", f"{result.access} only"))
        if result.mean_queries is not None:
            rows.append(("Queries per example", f"{result.mean_queries:,.0f}"))
    if result.saved_images is not None:
        rows.append(("Saved as 8-bit PNG", f"{result.saved_images:,} of {result.statuses['broken']:,}"))
    rows.append(("Passes", f"{result.forward_passes + result.backward_passes:,} in {result.seconds:.1f} s"))
    return rows


def side_by_side(results: list[StoredResult]) -> list[list[str]]:
    """Accuracy by eps, for audits that share their bounds."""
    rows = [["model", *(format_eps(point.eps) for point in results[0].curve)]]
    for result in results:
        rows.append([result.recipe.model, *(percent(point.accuracy) for point in result.curve)])
        if result.curve[-1].certified is not None:
            rows.append(["… of which proven", *(percent(point.certified or 0) for point in result.curve)])
    return rows
