"""Which tests the quick run takes. `--all` takes every one."""

from pathlib import Path

from tests.rig import parts

TESTS = Path(__file__).resolve().parents[1]
UNIT = TESTS / "unit"
SYSTEM = TESTS / "system"


def are_all_unit_tests(paths):
    return all(path.is_relative_to(UNIT) for path in paths)


def is_quick(item):
    """Leaves out tests/system, the tests that are marked slow, and those that need Vulkan or the second build."""
    if item.path.resolve().is_relative_to(SYSTEM) or item.get_closest_marker("slow"):
        return False
    needs = _needs(item)
    second_build = "older" if parts.usual_build() == parts.CURRENT else "current"
    return "vulkan" not in needs and second_build not in needs


def is_asked_for(item, named_paths):
    """A file or a test that is named runs in full, and so does tests/system or a folder in it."""
    file = item.path.resolve()
    return any(file == path or (path.is_relative_to(SYSTEM) and file.is_relative_to(path)) for path in named_paths)


def _needs(item):
    """Returns the names of a test's fixtures and markers, with the one that `each_build` stands for."""
    names = {*item.fixturenames, *(marker.name for marker in item.iter_markers())}
    if "each_build" in names:
        names.add(item.callspec.params["each_build"])
    return names
