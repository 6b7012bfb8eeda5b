"""Chooses one model among the GGUF files of a repository, by their names."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from wavo.errors import ModelError
from wavo.formats.gguf import part_names, whole_name
from wavo.graph.weights import TENSOR_TYPES

# In order of preference: Q4_K_M, which other tools take by default too, and then the smaller downloads first.
_PREFERRED = "q4_k_m q4_k q4_k_s q4_0 q4_1 q5_k_m q5_k q5_k_s q5_0 q5_1 q6_k q8_0 f16 bf16 f32".split()  # noqa: SIM905
_QUANTISATION = re.compile(  # a whole word such as q4_k_m, iq2_xs, bf16 or mxfp4
    r"(?<![a-z0-9])(?:[it]?q\d(?:_(?:\d|k|nl|x*[sml]))*|(?:bf|fp?)(?:16|32)|(?:mx|nv)fp4)(?![a-z0-9])"
)
_MAX_LISTED = 40  # choices in an error message


def quantisation_of(filename: str) -> str | None:
    """Returns, in lower case, the quantisation in the file's name, or else the one in its folder's name."""
    found = _QUANTISATION.findall(filename.lower())
    return _usual_spelling(found[-1]) if found else None  # the file's name comes after its folder's


def models_among(filenames: Iterable[str]) -> list[str]:
    """Returns one file for each model: the first part of a split model, unless the whole file is there as well."""
    firsts = {part_names(name)[0] for name in filenames if name.lower().endswith(".gguf") and not _is_accessory(name)}
    return sorted(name for name in firsts if whole_name(name) == name or whole_name(name) not in firsts)


def matching(models: Collection[str], choice: str) -> list[str]:
    """Returns the models that match `choice`, the text after the colon: a quantisation, a path or a file's name."""
    wanted = whole_name(choice).lower()
    if by_path := [name for name in models if whole_name(name).lower() == wanted]:
        return by_path
    return [name for name in models if quantisation_of(name) == _usual_spelling(wanted) or _bare_name(name) == wanted]


def candidates(models: Collection[str], choice: str | None) -> list[str]:
    """Returns the models that could be meant: exactly one, unless there is none or the user must say which."""
    if choice:
        return matching(models, choice)
    runnable = [name for name in models if _is_runnable(name)]
    usual = [name for name in runnable if quantisation_of(name) in _PREFERRED]
    if len({_model_name(name) for name in usual}) != 1:  # these are not quantisations of a single model
        return runnable
    best = min((str(quantisation_of(name)) for name in usual), key=_PREFERRED.index)
    return matching(usual, best)


def choose(repository: str, models: Collection[str], choice: str | None) -> str:
    """Returns the one model that is meant, or raises an error that lists the choices."""
    found = candidates(models, choice)
    if len(found) > 1:
        raise ambiguity(repository, found, models)
    if found and _is_runnable(found[0]):
        return found[0]
    runnable = [name for name in models if _is_runnable(name)]
    if not runnable:
        raise ModelError(f"{repository}: wavo runs none of its quantisations: {listed(models, models)}")
    problem = f"wavo cannot run {choice}" if found else f"it has no {choice}"
    raise ModelError(f"{repository}: {problem}; name one of these after the colon: {listed(runnable, models)}")


def ambiguity(repository: str, found: Collection[str], models: Collection[str]) -> ModelError:
    return ModelError(f"{repository}: several of its files fit; name one after a colon: {listed(found, models)}")


def choice_for(filename: str, models: Collection[str]) -> str:
    """Returns the shortest text after the colon that means this model alone."""
    quantisation = quantisation_of(filename)
    return quantisation if quantisation and matching(models, quantisation) == [filename] else filename


def listed(filenames: Collection[str], models: Collection[str]) -> str:
    choices = [choice_for(name, models) for name in list(filenames)[:_MAX_LISTED]]
    return ", ".join(choices) + (f" and {len(filenames) - len(choices)} more" if len(filenames) > len(choices) else "")


def _is_accessory(filename: str) -> bool:
    """Whether the file is a vision projector or an importance matrix (imatrix), and not a model quantised by one."""
    name = _bare_name(filename)
    return "mmproj" in name or "projector" in name or ("imatrix" in name and not quantisation_of(filename))


def _is_runnable(filename: str) -> bool:
    """Whether the name suggests a type that wavo runs. A suffix such as _M names a mixture that is mostly that type."""
    quantisation = quantisation_of(filename)
    if not quantisation:
        return True
    main_type = re.sub(r"_x*[sml]$", "", quantisation).upper()  # a bare Q4 stands for any Q4_ type
    return any(main_type in (known.name, known.name.partition("_")[0]) for known in TENSOR_TYPES)


def _usual_spelling(quantisation: str) -> str:
    return {"fp16": "f16", "fp32": "f32"}.get(quantisation, quantisation)


def _bare_name(filename: str) -> str:
    return PurePosixPath(whole_name(filename)).name.lower()


def _model_name(filename: str) -> str:
    """Returns the name without its quantisation, which is the same for all files of one model."""
    return re.sub(r"[\W_]", "", _QUANTISATION.sub("", _bare_name(filename)))
