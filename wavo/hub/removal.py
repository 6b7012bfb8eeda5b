"""Removes models from wavo's cache and from the hub's, and from nowhere else."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from wavo.errors import ModelError, UsageError
from wavo.formats.gguf import part_names, read_gguf, whole_name
from wavo.hub import catalog, conversions, gguf_choice, hf_cache
from wavo.hub.resolve import is_repository, looks_like_path


@dataclass
class _Plan:
    paths: list[Path] = field(default_factory=list)  # all that the steps may remove
    steps: list[Callable[[], None]] = field(default_factory=list)

    def add(self, paths: list[Path], step: Callable[[], None]) -> None:
        if paths:
            self.paths += paths
            self.steps.append(step)

    def add_conversions(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.add([path], partial(conversions.remove, path))

    def add_download(self, repository: str, filename: str) -> None:
        for name in part_names(filename):
            self.add(hf_cache.copies(repository, name), partial(hf_cache.remove_file, repository, name))

    def add_repository(self, repository: str) -> None:
        self.add_conversions(conversions.paths_of(repository))
        self.add(hf_cache.contents(repository), partial(hf_cache.remove_repository, repository))


def remove(name: str) -> int:
    """Removes a model, named as for `-m` or as `wavo models` and `wavo pull` show it. Returns the bytes freed."""
    if not name:  # as a path, it would be the current folder
        raise UsageError("the model's name is empty")
    plan = _plan_for(name)
    if not plan.steps:
        raise ModelError(f"{name}: it is not on this machine")
    sizes = _sizes(plan.paths)
    for step in plan.steps:
        step()
    return sum(size for path, size in sizes.items() if not path.exists())


def _plan_for(name: str) -> _Plan:
    plan = _Plan()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if catalog.entry_named(name.partition(":")[0]):
        entry, tensor_type = catalog.look_up(name)
        for repository in filter(None, (entry.repository, entry.export)):  # the model may have come from either
            _add_from_repository(plan, repository, tensor_type)
    elif "/" not in name and (of_label := conversions.paths_of(name)):  # a converted folder, as `wavo models` names it
        plan.add_conversions(of_label)
    elif os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        _add_file(plan, path)
    elif of_folder := _conversions_of(path):  # the folder itself may be gone
        plan.add_conversions(of_folder)
    elif os.path.isdir(path):  # noqa: PTH112
        raise ModelError(f"{name}: wavo keeps no conversion of this folder, and never removes a folder of yours")
    elif is_repository(name):
        repository, _, choice = name.partition(":")
        _add_from_repository(plan, repository, choice)
    elif not looks_like_path(name):
        catalog.look_up(name)  # raises, with the nearest name
    return plan


def _add_from_repository(plan: _Plan, repository: str, choice: str | None) -> None:
    if not choice:  # no tensor type or file was named after a colon
        plan.add_repository(repository)
        return
    ours = [conversion for conversion in conversions.conversions() if conversion.source == repository]
    plan.add_conversions(conversion.path for conversion in ours if _type_of(conversion) == choice.lower())
    filenames = [name for snapshot in hf_cache.snapshots(repository) for name in hf_cache.filenames(snapshot)]
    models = gguf_choice.models_among(filenames)
    found = gguf_choice.matching(models, choice)
    if len(found) > 1:
        raise gguf_choice.ambiguity(repository, found, models)
    for name in {part_names(name)[0] for name in filenames}:  # the model may be cached both whole and in parts
        if found and whole_name(name) == whole_name(found[0]):
            plan.add_download(repository, name)


def _add_file(plan: _Plan, path: Path) -> None:
    place = path.parent.resolve() / path.name  # a link is not followed: even one into a cache is the user's own file
    ours = [each.path for each in conversions.conversions() if each.path.parent.resolve() / each.path.name == place]
    if ours:
        plan.add_conversions(ours)
    elif place.suffix.lower() == ".gguf" and (origin := hf_cache.origin(place)):
        plan.add_download(*origin)
    else:
        raise ModelError(f"{path}: it is no model in wavo's cache or the hub's, and wavo removes no other file")


def _conversions_of(folder: Path) -> list[Path]:
    try:
        return conversions.paths_of(conversions.label_of(folder))
    except (OSError, RuntimeError):  # a loop of links
        return []


def _type_of(conversion: conversions.Conversion) -> str:
    if conversion.tensor_type == conversions.DEFAULT_TYPE:  # a placeholder; only the file itself tells the type
        with contextlib.suppress(ModelError):
            return read_gguf(conversion.path).main_type
    return conversion.tensor_type


def _sizes(paths: list[Path]) -> dict[Path, int]:
    """Returns the size of each file behind the paths, except files with another hard link, which free nothing."""
    files = {path.resolve() for path in paths if path.is_file()}
    return {path: path.stat().st_size for path in files if path.stat().st_nlink == 1}
