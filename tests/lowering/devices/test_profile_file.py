import random
import re
from pathlib import Path

import pytest

from grammar.diagnostics import CompileError
from lowering.devices.op_attributes import FACTS
from lowering.devices.placement import place
from lowering.devices.profile import Costs
from lowering.devices.profile_file import builtin_names, load_profile
from tests.support.devices import chain, profile_file, profile_text, targets

LIMIT = '\n[[limit]]\nname = "n"\nreason = "r"\nsource = "manual"\n'


def error_of(reference):
    with pytest.raises(CompileError) as caught:
        load_profile(str(reference))
    return caught.value.diagnostic


def test_the_built_in_profiles_load_and_only_those_with_a_tool_claim_a_check():
    profiles = {name: load_profile(name) for name in builtin_names()}
    assert all(profile.name == name for name, profile in profiles.items())
    checked = [name for name, profile in profiles.items() if profile.checked_with]
    assert checked == [
        "cpu",
        "ethos-u55",
        "ethos-u65",
        "ethos-u85",
        "gpu",
        "micro",
        "openvino",
        "qualcomm",
    ]
    assert [name for name, p in profiles.items() if not p.tool] == ["edgetpu", "mediatek", "nnapi"]


def test_every_fact_is_used_by_a_built_in_profile():
    limits = [limit for name in builtin_names() for limit in load_profile(name).limits]
    used = {condition.fact for limit in limits for condition in (*limit.when, *limit.require)}
    assert FACTS.keys() - used == {"mixed_ranks"}  # users' profiles may have it


def test_the_manual_has_every_fact_and_a_profile_that_loads(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "devices.md").read_text("utf-8")
    assert [name for name in FACTS if f"`{name}`" not in manual] == []
    (tmp_path / "acme.toml").write_text(re.search("```toml\n(.*?)```", manual, re.S)[1])
    acme = load_profile(str(tmp_path / "acme.toml"))
    assert (acme.name, acme.costs, len(acme.limits)) == ("acme", Costs(), 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_and_line_ends_read_the_same(tmp_path, encoding):
    text = profile_text(top='description = "Größe 测试"', rest=LIMIT + "require = { rank = 2 }\n")
    plain, other = tmp_path / "plain.toml", tmp_path / "ü ther.toml"
    plain.write_bytes(text.encode())
    marked = "\ufeff" + text if encoding.endswith("be") else text
    other.write_bytes(marked.replace("\n", "\r\n").encode(encoding))
    assert load_profile(str(other)) == load_profile(str(plain))
    assert load_profile(str(other)).description == "Größe 测试"


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("", 1, "`format` is missing"),
        ("format = 2", 1, "version 2, and nxpu reads version 1"),
        ("format = 1\nname = ", 2, "not valid TOML"),
        ('format = 1\nname = "a"\nkind = "npu"', 1, "takes nothing"),
        (profile_text(name="../a"), 2, "letters, digits"),
        (profile_text(name="failed"), 2, "reserved"),
        (profile_text(kind="tpu"), 3, "`tpu` is not known"),
        (profile_text(top="memroy = 'x'"), 4, "did you mean `memory`"),
        (profile_text(top="limit = 3"), 4, "a list of tables"),
        (profile_text(ops=["CONV2D"]), 9, "did you mean `CONV_2D`"),
        (profile_text(rest="types = ['f32']"), 11, "`f32` is not known"),
        (profile_text(rest="since = '30'"), 11, "`30` is not known"),
        (profile_text(rest="[costs]\nbytes_per_us = 0"), 12, "above zero"),
        (profile_text(rest="[costs]\nlaunch_us = nan"), 12, "above zero"),
        (profile_text(rest="[check]\ntool = 'vela'"), 11, "`config` is missing"),
        (profile_text(rest=LIMIT.replace("manual", "hearsay")), 15, "not a key of [sources]"),
        (profile_text(rest=LIMIT + "require = { rnak = 4 }"), 16, "did you mean `rank`"),
        (profile_text(rest=LIMIT + "require = { rank = '4' }"), 16, "whole numbers"),
        (profile_text(rest=LIMIT + "when = { pads = 1 }"), 16, "true or false"),
        (profile_text(rest=LIMIT + "when = { rank = { min = 3, max = 2 } }"), 16, "from 3"),
        ('format = 1\nname = "a"\nextends = "bad.toml"', 3, "circle"),
    ],
)
def test_a_malformed_profile_is_an_error_at_its_line(tmp_path, text, line, said):
    path = tmp_path / "bad.toml"
    path.write_text(text)
    error = error_of(path)
    assert (error.span.file, error.span.line) == (str(path), line)
    assert said in f"{error.message} {error.help}"


def test_unknown_names_levels_and_files(tmp_path):
    assert error_of("ethos-u56").help.startswith("did you mean `ethos-u")
    assert "no level `26`" in error_of("nnapi@26").message
    assert "cannot read" in error_of(tmp_path / "none.toml").message
    assert "cannot read" in error_of("a\0b/c").message
    (tmp_path / "big.toml").write_text("#" * (2 << 20))
    assert "1 MiB" in error_of(tmp_path / "big.toml").message


def test_any_value_at_any_key_is_an_error_or_a_usable_profile(tmp_path):
    rest = LIMIT + "when = { rank = 2 }\nrequire = { 'option:beta' = 1 }\nfatal = true\n"
    lines = profile_text(ops=["TANH"], top="levels = ['a']", rest=rest).splitlines()
    values = ["[]", "{}", "[[]]", "[{}]", "-1", "inf", "true", "''", "1979-05-27", "{ min = [] }"]
    choose, outcomes = random.Random(0).choice, set()
    for _ in range(150):
        changed = list(lines)
        row = choose([row for row, line in enumerate(lines) if "=" in line])
        inner = "{" in lines[row] and choose([True, False])
        head = lines[row].rpartition("=")[0] if inner else lines[row].partition("=")[0]
        changed[row] = f"{head}= {choose(values)}{' }' if inner else ''}"
        (tmp_path / "p.toml").write_text("\n".join(changed))
        try:
            outcomes.add(len(place(chain("TANH"), targets(str(tmp_path / "p.toml"))).partitions))
        except CompileError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


def test_an_extension_keeps_the_check_only_while_it_adds_no_rule(tmp_path):
    head = 'format = 1\nname = "mine"\nextends = "ethos-u55"\n'
    (tmp_path / "costs.toml").write_text(head + "[costs]\nlaunch_us = 7")
    (tmp_path / "rules.toml").write_text(head + '[[support]]\nops = ["SIN"]\nsource = "probes"')
    costs, rules = (load_profile(str(tmp_path / f)) for f in ("costs.toml", "rules.toml"))
    base = load_profile("ethos-u55")
    assert (costs.costs.launch_us, costs.limits) == (7, base.limits)
    assert (costs.checked_with, rules.checked_with) == (base.checked_with, "")


def test_a_profile_knows_the_users_files_that_it_came_from(tmp_path):
    first, second = tmp_path / "first.toml", tmp_path / "second.toml"
    first.write_text('format = 1\nname = "a"\nextends = "ethos-u55"')
    second.write_text('format = 1\nname = "b"\nextends = "first.toml"')
    assert load_profile(str(second)).files == (first, second)


@pytest.mark.parametrize(
    ("devices", "options", "said"),
    [
        (["gpu,gpu"], {}, "two profiles named `gpu`"),
        (["gpu,"], {}, "empty name"),
        (["gpu"], {"off": ["nnapi"]}, "names no device"),
        (["gpu"], {"require_npu": True}, "needs an NPU"),
    ],
)
def test_wrong_lists_of_devices(devices, options, said):
    with pytest.raises(CompileError, match=said):
        targets(*devices, **options)


def test_the_cpu_is_the_last_resort_unless_an_npu_is_required(tmp_path):
    def names(*devices, **options):
        return [profile.name for profile in targets(*devices, **options).profiles]

    assert names("nnapi@29, gpu") == ["nnapi@29", "gpu", "cpu"]
    assert names("nnapi", require_npu=True) == ["nnapi"]
    assert names("gpu", profile_file(tmp_path, "host", kind="cpu")) == ["gpu", "host"]
    assert targets("nnapi@29", off=["nnapi"]).unavailable == {"nnapi@29"}
