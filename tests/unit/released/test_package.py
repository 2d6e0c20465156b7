"""Today's package has all that the first release offered to people and to programs. It may have more."""

import pytest

from tests.rig import surface

NAMES = surface.recorded("names")


@pytest.mark.parametrize("kind", ["commands", "settings", "error codes"])
def test_nothing_that_a_user_types_or_matches_is_gone(kind):
    today = surface.of_the_package()[kind]
    assert [entry for entry in surface.recorded("package")[kind] if entry not in today] == []


def test_every_name_can_still_be_imported_and_called_in_the_same_way():
    broken = []
    for name, old in NAMES.items():
        try:
            new = surface.signature_of(name)
        except (ImportError, AttributeError):
            broken.append(f"{name} is gone")
            continue
        if not surface.takes_every_call_of(old, new):
            broken.append(f"{name}{old} is now {new}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=..., more=..., *, c, other=...)", True),
        ("(a=..., b=..., c=...)", True),
        ("(a, b, *, c)", False),
        ("(a, more=..., b=..., *, c)", False),
        ("(a, *, b=..., c)", False),
        ("(renamed, b=..., *, c)", False),
        ("(a, b=..., *, c, more)", False),
        ("(a, b=...)", False),
    ],
)
def test_a_signature_may_only_gain_parameters_with_defaults(new, is_compatible):
    assert surface.takes_every_call_of("(a, b=..., *, c)", new) == is_compatible
