"""The text of each kind of remedy, and edits written against the user's files."""

import ast
import tempfile
from pathlib import Path

import pytest
from cause_evidence import Run, code, site
from hypothesis import given
from hypothesis import strategies as st

from oomwise.diagnose.fixes import Advice, Command, Edit, Flag, SetEnv, Setting, render
from oomwise.evidence.records import Batch, GradPass

SAFE = {"changes_results": False}
NOT_HERE = "cannot be matched to the recording"


@pytest.mark.parametrize(
    ("remedy", "text"),
    [
        (Advice("Do it", **SAFE), "# Do it."),
        (Advice("Do it", changes_results=True), "# Do it (may change results)."),
        (Advice("One.\nTwo", "f(x)", **SAFE), "# One.\n# Two: f(x)"),
        (Advice("Do it", "f(x)\ng(x)", **SAFE), "# Do it:\n#   f(x)\n#   g(x)"),
        (Advice("Do it", "x" * 101, **SAFE), f"# Do it: {'x' * 101}"),
        (Advice("Do it", "x" * 102, **SAFE), f"# Do it:\n#   {'x' * 102}"),
        (Setting("Do it", "f(x)", changes_results=True), "# Do it (may change results):\nf(x)"),
        (Setting("", "f(x)", **SAFE), "f(x)"),
        (Setting("Or", "f(x)", is_alternative=True, **SAFE), "# Or: f(x)"),
        (SetEnv("Set", "A", "b:1,c:2", **SAFE), "# Set:\nexport A=b:1,c:2"),
        (SetEnv("", "A", "b:[1:2,>:4]", **SAFE), "export A='b:[1:2,>:4]'"),
        (SetEnv("", "A", "b:1", is_windows=True, **SAFE), "set A=b:1"),
        (SetEnv("", "A", "", **SAFE), "unset A"),
        (Flag("Add", "docker run", "--shm-size=8g", **SAFE), "# Add: docker run --shm-size=8g"),
        (Command("Look", "nvidia-smi", **SAFE), "# Look:\nnvidia-smi"),
        (Edit("After it", "train.py:3", "del x", **SAFE), "# After it:\ndel x"),
        (Edit("After it", "train.py:3", lambda quotes: "del x", **SAFE), "# After it:\ndel x"),
        (Edit("After it", "train.py:3", lambda quotes: None, (), Advice("In words", **SAFE), **SAFE), "# In words."),
    ],
)
def test_the_text_of_a_remedy(remedy, text):
    assert render([remedy]) == text
    assert render([remedy, remedy]) == f"{text}\n{text}"


def finding_of(run, folder, source):
    """Explains a run whose script is `source`, and checks that the code in its fix compiles."""
    if source is not None:
        (folder / "train.py").write_bytes(source if isinstance(source, bytes) else source.encode())
    (finding,) = run.explain(folder / ".oomwise" / "run").findings
    compile(code(finding), "the fix", "exec")
    return finding


def keeps_graphs(statement, line=1, roots="scalars"):
    return Run().grow(100, in_graphs=1, graph_roots=roots, site=site(statement, f"train.py:{line}"))


def leaks(statement, line=1):
    return Run().grow(100, site=site(statement, f"train.py:{line}"))


@pytest.mark.parametrize(
    ("source", "line", "recorded", "expected"),
    [
        ('history["top1"].append(loss)', 1, "history['...'].append(loss)", 'history["top1"].append(loss.item())'),
        ('kept[f"run 1/{n:03d}"] = loss', 1, "kept[f'...{n:...}'] = loss", 'kept[f"run 1/{n:03d}"] = loss.item()'),
        ("for x in y:\n\ttotal += loss  # sum\n", 2, "total += loss", "total += loss.item()  # sum"),
        ("total += loss*n", 1, "total += loss * n", "total += (loss*n).item()"),
        ("kept.insert(0, out.loss)", 1, "kept.insert(0, out.loss)", "kept.insert(0, out.loss.item())"),
        (
            "kept.append(\n    a  # why\n    + b,\n)",
            1,
            "kept.append(a + b)",
            "kept.append(\n    (a  # why\n    + b).item(),\n)",
        ),
        ("if x: kept.append(loss)", 1, "kept.append(loss)", "if x: kept.append(loss.item())"),
        ("f(loss); kept.append(loss); g()", 1, "kept.append(loss)", "f(loss); kept.append(loss.item()); g()"),
        ("hook(lambda out: kept.append(out))", 1, "kept.append(out)", "hook(lambda out: kept.append(out.item()))"),
        ('f("é"); kept["損失"] = π', 1, "kept['...'] = π", 'f("é"); kept["損失"] = π.item()'),
        ('kept["a\u2028b\x0c"] = loss', 1, "kept['...'] = loss", 'kept["a\u2028b\x0c"] = loss.item()'),
        (b"x = 1\r\nkept.append(\r\n  loss)\r\n", 2, "kept.append(loss)", "kept.append(\n  loss.item())"),
        (b"\xef\xbb\xbfkept.append(loss)\n", 1, "kept.append(loss)", "kept.append(loss.item())"),
        (b"# coding: latin-1\nkept['\xe9'] = loss\n", 2, "kept['...'] = loss", "kept['é'] = loss.item()"),
    ],
)
def test_an_edit_is_the_users_own_line(tmp_path, source, line, recorded, expected):
    finding = finding_of(keeps_graphs(recorded, line), tmp_path, source)
    assert code(finding) == expected
    assert f"Replace train.py:{line} with" in finding.fix


@pytest.mark.parametrize("run", [keeps_graphs, leaks])
@pytest.mark.parametrize(
    "source",
    [None, "", 'other["top1"].append(loss)', '\nkept["top1"].append(loss)', 'kept["top1"].append(loss', b"\xff\0"],
    ids=["gone", "empty", "changed", "moved", "bad syntax", "binary"],
)
def test_without_the_recorded_line_there_is_only_advice(tmp_path, run, source):
    finding = finding_of(run("kept['...'].append(loss)"), tmp_path, source)
    assert code(finding) == ""
    assert "'...'" not in finding.fix
    assert f"train.py:1 {NOT_HERE}" in finding.fix


@pytest.mark.parametrize(
    ("recorded", "expected"), [("kept['a'].append(x)", "kept['a'].append(x.item())"), ("kept['...'].append(x)", "")]
)
def test_a_notebooks_cell_is_quoted_only_if_nothing_was_redacted(recorded, expected):
    (finding,) = Run().grow(100, in_graphs=1, graph_roots="scalars", site=site(recorded)).explain().findings
    assert code(finding) == expected


@pytest.mark.parametrize(
    ("source", "roots"),
    [
        ("kept += [loss]", "scalars"),
        ("kept.extend((a, b))", "scalars"),
        ("kept.extend(losses)", "scalars"),
        ("kept.update({step: loss})", "scalars"),
        ("kept.extend([f(x) for x in y])", "tensors"),
        ("kept.extend(f(x) for x in y)", "tensors"),
        ("kept.extend(f(x) for x in y)", "nested"),
        ("kept.append(*losses)", "scalars"),
    ],
)
def test_a_value_that_cannot_be_wrapped_gets_advice(tmp_path, source, roots):
    finding = finding_of(keeps_graphs(source, roots=roots), tmp_path, source)
    assert code(finding) == ""
    assert "store this" in finding.fix


def test_a_collection_that_is_stored_whole_is_detached_whole(tmp_path):
    source = "kept.append({'loss': loss})"
    expected = "kept.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, {'loss': loss}))"
    assert code(finding_of(keeps_graphs(source, roots="nested"), tmp_path, source)) == expected


@pytest.mark.parametrize(
    ("source", "recorded", "expected"),
    [
        ('self.log["top1"].append(x)', "self.log['...'].append(x)", 'del self.log["top1"][:-1]'),
        ('log["{0}"] += [x]', "log['...'] += [x]", 'del log["{0}"][:-1]'),
        ('if log["top1"]: log["top5"].append(x)', "log['...'].append(x)", 'del log["top5"][:-1]'),
        ('log["top1"].append(len(log["top1"]))', "log['...'].append(len(log['...']))", 'del log["top1"][:-1]'),
        # Both look the same once they are redacted, and the wrong one would delete the wrong list.
        ('log["top1"].append(log["top5"])', "log['...'].append(log['...'])", ""),
    ],
)
def test_added_code_calls_the_holder_what_the_user_does(tmp_path, source, recorded, expected):
    assert code(finding_of(leaks(recorded), tmp_path, source)) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('loss = model(batch["x1"]).sum()', 'batch["x1"] = batch["x1"][:, :100]'),
        ('loss = mse(model(batch["x1"]), batch["y1"])', ""),
    ],
)
def test_a_crop_never_names_another_entry_of_the_batch(tmp_path, source, expected):
    batch = Batch(5, 6, {"x": [8, 200]}, location="train.py:1", arguments={"x": "batch['...']"})
    assert code(finding_of(Run().train().add(batch).fails(), tmp_path, source)) == expected


def loads(recorded):
    """`recorded` has the load, and then one restoring call on each line."""
    statement, *calls = recorded.splitlines()
    restores = [site(call, f"train.py:{line}") for line, call in enumerate(calls, 2) if call]
    return Run().load(500, 600, location="train.py:1", statement=statement, restores=restores).train()


LOAD, RESTORE = "saved = torch.load(path)", "net.load_state_dict(saved)"


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        (f"{LOAD}  # resume\n{RESTORE}  # weights", "path, model=net"),
        (
            f"{LOAD}\nself.net.load_state_dict(saved['net'])\nopts[0].load_state_dict(saved['opt'])",
            "path, net=self.net, opt=opts[0]",
        ),
        (f"saved = torch.load(path, map_location='cpu', weights_only=True)\n{RESTORE}", "path, model=net"),
        (
            "saved = torch.load(path, weights_only=False)\nnet.load_state_dict(saved, strict=False)",
            "path, {'weights_only': False, 'strict': False}, model=net",
        ),
    ],
)
def test_a_load_and_its_restores_become_one_call(tmp_path, source, arguments):
    finding = finding_of(loads(source), tmp_path, source)
    assert code(finding) == f"import oomwise; saved = oomwise.load_checkpoint({arguments})"


def test_the_call_has_the_path_and_the_keys_that_the_recording_lacks(tmp_path):
    source = 'saved = torch.load(f"{run}/epoch 3")\nnet.load_state_dict(saved["net2"])'
    finding = finding_of(loads("saved = torch.load(f'{run}...')\nnet.load_state_dict(saved['...'])"), tmp_path, source)
    assert code(finding) == 'import oomwise; saved = oomwise.load_checkpoint(f"{run}/epoch 3", net2=net)'
    assert "Replace train.py:1, and line 2, with" in finding.fix


@pytest.mark.parametrize(
    ("source", "recorded"),
    [
        (LOAD, None),
        (f"saved = torch.load(f=path)\n{RESTORE}", None),
        (f"saved = torch.load(path)['net']\n{RESTORE}", None),
        (f"{LOAD}\nnet.load_state_dict(saved['net/ema'])", None),
        (f"{LOAD}\nnet.load_state_dict(saved['class'])", None),
        (f"{LOAD}\nnet.load_state_dict(saved[key])", None),
        (f"{LOAD}\n{RESTORE}\nema.load_state_dict(saved)", None),
        (f"{LOAD}\npass", f"{LOAD}\n{RESTORE}"),
        # Replacing these lines would drop the rest of what they do.
        (f"if resume: {LOAD}\n{RESTORE}", f"{LOAD}\n{RESTORE}"),
        (f"{LOAD}; step = saved['step']\n{RESTORE}", f"{LOAD}\n{RESTORE}"),
        (f"{LOAD}\nmissing, _ = {RESTORE}", f"{LOAD}\n{RESTORE}"),
        (f"{LOAD}\nif resume:\n    {RESTORE}", f"{LOAD}\n\n{RESTORE}"),
    ],
)
def test_a_load_that_one_call_cannot_replace_gets_an_example(tmp_path, source, recorded):
    finding = finding_of(loads(recorded or source), tmp_path, source)
    assert code(finding) == ""
    assert "oomwise.load_checkpoint(path, model=model, optimizer=optimizer)" in finding.fix


def test_as_an_alternative_the_call_is_a_comment(tmp_path):
    restores = [site(RESTORE, "train.py:2")]
    run = Run().load(100, retained=100, steps_retained=1, location="train.py:1", restores=restores)
    finding = finding_of(run, tmp_path, f"{LOAD}\n{RESTORE}")
    assert code(finding) == "del saved"
    assert "oomwise.load_checkpoint(path, model=net)" in finding.fix


def test_an_edit_that_needs_a_helper_defines_it_first(tmp_path):
    run = Run()
    for size in (0, 50, 100):
        run.search(run.holder(size, item_kind="model", site=site("kept.append(net)", "train.py:1")), trigger="trial")
    helper, edited = ast.parse(code(finding_of(run, tmp_path, "kept.append(net)"))).body
    assert (helper.name, ast.unparse(edited)) == ("on_disk", "kept.append(on_disk(net))")


@pytest.mark.parametrize(
    ("run", "users_next_line"),
    [
        (Run().model(vocabulary=50_000).add(Batch(0, 1, {}, tokens=8000)).fails(), ""),
        (Run().model(2000).train(needs=9500, phase="optimizer"), ""),
        (Run().train().evaluate(keeps=100, path="Trainer.evaluation_loop(): all_preds", site=None), ""),
        (Run().load(500, 600, loader="deepspeed").train(), ""),
        (Run().grow(100, path="main(): log['loss']", type="dict", site=None), ""),
        (Run().grow(100, type="_lru_cache_wrapper"), "def read(): pass"),
        (Run().train().add(GradPass(5, 1, "Net", "train.py:1")).evaluate(needs=500), "    model(x)"),
    ],
    ids=["chunked loss", "optimizer", "Trainer", "DeepSpeed", "holder's path", "decorator", "no_grad"],
)
def test_code_that_quotes_no_file_compiles(run, users_next_line):
    (finding,) = run.explain().findings
    assert code(finding)
    assert compile(f"{code(finding)}\n{users_next_line}", "the fix", "exec")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters='\0\r\n"\\') | st.sampled_from("é損{}#;\x0c\x85\u2028"))
# Each is the user's code, with {0} for any text, and then the same code as a recording has it.
STORES = [
    ('kept["{0}"] = ', "", "kept['...'] = {}"),
    ('kept["{0}"] .append( ', " , )", "kept['...'].append({})"),
    ('kept.setdefault("{0}",\n      ', ")", "kept.setdefault('...', {})"),
    ("total+=", "", "total += {}"),
]
VALUES = [("loss", "loss"), ('out["{0}"]', "out['...']"), ('f(loss, "{0}")', "f(loss, '...')")]


@given(
    text=TEXT,
    indent=st.sampled_from([" ", "\t", "        "]),
    before=st.sampled_from(["", 'if x != "{0}": ', 'log("{0}") ;  ']),
    store=st.sampled_from(STORES),
    value=st.sampled_from(VALUES),
    after=st.sampled_from(["", '; log("{0}")', "  # {0}."]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_wrapping_the_value_leaves_the_rest_of_the_line_alone(text, indent, before, store, value, after, newline):
    head, tail = (before + store[0] + value[0]).format(text), (store[1] + after).format(text)
    source = f"for x in y:  # {text}\n{indent}{head}{tail}\n".replace("\n", newline)
    with tempfile.TemporaryDirectory() as folder:
        finding = finding_of(keeps_graphs(store[2].format(value[1]), line=2), Path(folder), source)
    assert code(finding) == f"{head}.item(){tail}"
