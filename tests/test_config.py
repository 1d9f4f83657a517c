import pytest
import yaml

from tests.support import ROOT
from tmlc_dist.config import Config, read_explicit_settings, read_settings, resolve_config, write_settings
from tmlc_dist.data.spec import read_spec
from tmlc_dist.errors import ConfigError


def test_config_defaults_come_from_the_recipe():
    assert (Config().recipe, Config().scaling) == ("default", "kernel")
    assert (Config(recipe="paper").scaling, Config(method="tmc").recipe) == ("range", "paper")


def test_an_unknown_recipe_is_an_error_with_any_method():
    with pytest.raises(ConfigError, match="Unknown recipe 'typo'"):
        resolve_config({"method": "tmc", "recipe": "typo"})


def test_explicit_and_edited_settings_persist_across_a_recipe_change(tmp_path):
    file = tmp_path / "config.yaml"
    write_settings(file, resolve_config({"epochs": Config().epochs}))  # explicit, although it is the recipe's value
    file.write_text(yaml.safe_dump(read_settings(file) | {"pull": 0.1}))
    paper = resolve_config(read_explicit_settings(file), {"recipe": "paper"})
    assert (paper.epochs, paper.pull, paper.scaling) == (Config().epochs, 0.1, "range")


def test_a_config_of_format_1_keeps_every_value():
    stored = read_settings(ROOT / "tests/stored/format1/default/model.json")["config"]
    assert resolve_config(stored).to_dict().items() >= stored.items()
    assert resolve_config(stored, {"recipe": "paper"}).epochs == (500, 200)


INVALID_YAML = {
    "flow nesting": ("hidden: " + "[" * 100_000, "nested more than 32"),
    "block nesting": ("".join(f"{' ' * depth}a:\n" for depth in range(600)), "line 33 is nested"),
    "alias chain": ("a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(600)), "nested"),
    "alias expansion": (
        "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
        "expand",
    ),
    "recursive alias": ("hidden: &a [*a]", "recursive alias"),
}


@pytest.mark.parametrize("read", [read_settings, read_spec])
@pytest.mark.parametrize("case", INVALID_YAML)
def test_yaml_beyond_the_limits_is_a_config_error(tmp_path, read, case):
    content, message = INVALID_YAML[case]
    (tmp_path / "file.yaml").write_text(content)
    with pytest.raises(ConfigError, match=rf"file\.yaml.*{message}"):
        read(f"{tmp_path}/file.yaml")


@pytest.mark.parametrize("content", ["seed: 2024-13-45", "1: 2", "seed: !!bool maybe"])
def test_an_invalid_scalar_is_a_config_error(tmp_path, content):
    (tmp_path / "file.yaml").write_text(content)
    with pytest.raises(ConfigError, match=r"file\.yaml"):
        read_settings(tmp_path / "file.yaml")


def test_ordinary_aliases_are_accepted(tmp_path):
    (tmp_path / "file.yaml").write_text("epochs: &sizes [8, 4]\nhidden: *sizes")
    assert resolve_config(read_settings(tmp_path / "file.yaml")).hidden == (8, 4)
