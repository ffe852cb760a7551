import sys

import pytest

from fastfusion import plugins
from fastfusion.errors import InputError
from tests.plugins import installed_package

GROUP = "fastfusion.things"


def test_listing_imports_nothing_and_loading_gives_the_object(tmp_path):
    with installed_package(tmp_path, "acme", "b, a = 2, 1", f"[{GROUP}]\nsecond = acme:b\nfirst = acme:a"):
        entries = plugins.installed(GROUP)
        assert list(entries) == ["first", "second"] and "acme" not in sys.modules
        assert plugins.load(entries["second"], int) == 2
    assert plugins.installed(GROUP) == {}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "cannot be loaded .ModuleNotFoundError"),
        ("def broken(:", "cannot be loaded .SyntaxError"),
        ("other = 1", "cannot be loaded .AttributeError"),
        ("thing = 'text'", "must be a int, not a str"),
    ],
)
def test_a_broken_plug_in_is_named(tmp_path, source, cause):
    with (
        installed_package(tmp_path, "acme", source, f"[{GROUP}]\nmine = acme:thing"),
        pytest.raises(InputError, match=f"plug-in mine .acme:thing. of the package acme {cause}"),
    ):
        plugins.load(plugins.installed(GROUP)["mine"], int)


def test_two_packages_cannot_share_a_name(tmp_path):
    with (
        installed_package(tmp_path / "a", "acme", "", f"[{GROUP}]\nmine = acme:thing"),
        installed_package(tmp_path / "b", "other", "", f"[{GROUP}]\nmine = other:thing"),
        pytest.raises(InputError, match=r"package other and .* package acme have one name"),
    ):
        plugins.installed(GROUP)
