"""The manual's configs are read by the real reader, and it leaves out no setting."""

import re

import pytest

from llamasup.config.loader import read_config
from llamasup.config.schema import Config
from llamasup.errors import Code
from tests.rig.manual import PAGES, ROOT, examples


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_config_in_the_manual_is_valid(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert read_config(tmp_path / "example.yaml")[1].data


def test_the_manual_names_every_setting_and_error_code():
    settings = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "warm-return.md"))
    api = (ROOT / "docs/api.md").read_text()
    schema = Config.model_json_schema()
    sections = [schema, *schema["$defs"].values()]
    keys = {key for section in sections for key in section.get("properties", ())}
    assert {"listen", "keep_for", "interval"} <= keys
    in_code = re.findall(r"(?<=[`.])\w+(?=[`.])", settings)
    in_mappings = re.findall(r"[{,] ?(\w+):", settings)
    assert keys - {*in_code, *in_mappings} == set()
    assert [code for code in Code if f"`{code}`" not in api] == []


def test_a_default_in_the_manuals_tables_is_a_value_as_code_or_else_words_in_brackets():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("configuration.md", "access.md"))
    defaults = [cell.strip() for cell in re.findall(r"^\| `[^|]*\|([^|]*)\|.*\|$", text, re.M)]
    assert len(defaults) > 70
    assert [cell for cell in defaults if not re.fullmatch(r"(`[^`]+`)? ?(\(.+\))?", cell)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]
