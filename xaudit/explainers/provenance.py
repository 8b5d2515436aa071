"""Recording and recovering the explainer that made an explanation."""

from dataclasses import replace

from xaudit.errors import InputError
from xaudit.explainers.registry import EXPLAINERS, REGISTRY_KEY_SETTING, Explainer
from xaudit.formatting import format_list
from xaudit.results.explanation import OMITTED, Explanation, TransientReference

# The setting in which `wrap` records the library's class, as "package.ClassName".
LIBRARY_CLASS_SETTING = "explainer"
# Options that a file without a registry key may lack, because they were added after it was saved.
_NEWER_OPTIONS = {"least_core": {"draws"}, "vae_counterfactual": {"beta"}}


def attach_explainer(explanation: Explanation, explainer: Explainer) -> Explanation:
    """Return `explanation` with an in-memory reference to the explainer that made it."""
    if not explainer.can_repeat:  # a precomputed result retains the reference that it came with
        return explanation
    return replace(explanation, explainer=TransientReference(explainer))


def find_explainer(explanation: Explanation) -> Explainer | None:
    """Return the explainer that made `explanation`, with its options; None if it is unknown."""
    explainer = explanation.explainer.value
    if explainer is None:
        registry_key = find_registry_key(explanation)
        if registry_key is None or registry_key not in EXPLAINERS:
            return None
        explainer = EXPLAINERS[registry_key]
    settings = explanation.settings
    options = {name: settings[name] for name in explainer.option_names if name in settings}
    if omitted := [name for name, value in options.items() if _is_omitted(value)]:
        raise InputError(
            f"The option {format_list(omitted)} of {explanation.method} wasn't saved, as it may "
            "hold training rows. Explain again, or save the audit with rows=True."
        )
    return explainer.with_options(**options)


def _is_omitted(value: object) -> bool:
    return isinstance(value, str) and value == OMITTED


def find_registry_key(explanation: Explanation) -> str | None:
    """Return the registry key of the explainer that made `explanation`, if it has one."""
    if REGISTRY_KEY_SETTING in explanation.settings:
        return explanation.settings[REGISTRY_KEY_SETTING]
    return explanation.method if _is_label_confirmed(explanation) else None


def _is_label_confirmed(explanation: Explanation) -> bool:
    """Return whether a result saved by 0.1.0, with no key, came from the method of its label.

    A registered method recorded all of its options in `settings`; a user's function recorded none.
    """
    if explanation.method not in EXPLAINERS or LIBRARY_CLASS_SETTING in explanation.settings:
        return False
    recorded_names = explanation.settings.keys()
    option_names = {
        key: set(explainer.variants.get(explanation.data_kind, explainer).default_options)
        for key, explainer in EXPLAINERS.items()
    }
    expected_names = option_names[explanation.method]
    if any(expected_names < names <= recorded_names for names in option_names.values()):
        return False  # a method with more options ran under this label
    if not expected_names:
        # The built-ins without options are exact and say so; a user's function has no error.
        return explanation.error is not None
    return expected_names - _NEWER_OPTIONS.get(explanation.method, set()) <= recorded_names
