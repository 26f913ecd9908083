"""Memory that spikes or is duplicated: each fault is named, and its printed fix frees what it says."""

import pytest
from harness import MIB, with_prelude
from script_parts import DEEP_MODEL, RESUME, SAVE


@pytest.mark.variant
def test_a_checkpoint_kept_after_resume(project):
    project.run(RESUME + "train(1)\n" + SAVE)

    faulty = project.run_faulty(f"""{RESUME}
class Session:
    def resume(self):
        self.restored = torch.load(path)
        model.load_state_dict(self.restored["model"])
        optimizer.load_state_dict(self.restored["optimizer"])
session = Session()
session.resume()
train(4)
""")

    assert faulty.causes == ["retained-checkpoint"]
    assert faulty.finding["holder"] == "session.restored['model']"
    assert faulty.finding["location"] == project.line_of("torch.load")
    project.assert_cured(faulty)


@pytest.mark.variant
def test_a_rollback_that_loads_beside_the_live_state(project):
    faulty = project.run_faulty(f"""{RESUME}train(2)
{SAVE}
blob = torch.load(path, "cpu", weights_only=True)
model.load_state_dict(blob["model"])
optimizer.load_state_dict(blob["optimizer"])
del blob
train(2)
{SAVE}""")

    assert faulty.causes == ["resume-peak"]
    project.assert_cured(faulty)


@pytest.mark.variant
def test_a_checkpoint_that_is_converted_as_it_is_loaded(project):
    faulty = project.run_faulty(f"""from safetensors.torch import load_file, save_file
{RESUME}
save_file({{name: weight.half() for name, weight in model.state_dict().items()}}, path)
weights = {{name: weight.float() for name, weight in load_file(path).items()}}
model.load_state_dict(weights)
train(4)
""")

    assert (faulty.causes, faulty.finding["holder"]) == (["retained-checkpoint"], "weights")
    project.assert_cured(faulty)


LONG_BATCH = f"""{DEEP_MODEL}
for step in range(1, 41):
    frames = torch.randn(8, 3000 if step == 23 else 40 + step % 7, 16)
    loss = model(frames).square().mean()
    loss.backward()
    optimizer.step()
"""


@pytest.mark.variant
def test_one_long_batch(project):
    faulty = project.run_faulty(LONG_BATCH)

    assert (faulty.causes, faulty.finding["step"]) == (["long-batch"], 23)
    assert "`frames` has shape 8 × 3000 × 16; the usual shape is 8 × 43 × 16." in faulty.finding["evidence"]
    assert "guard.backward(lambda frames: model(frames)" in project.follow(faulty.finding["fix"])


@pytest.mark.variant
def test_a_long_batch_counts_optimizer_steps_under_accumulation(project):
    result = project.run(f"""{DEEP_MODEL}
for batch in range(1, 81):
    model(torch.randn(8, 3000 if batch == 50 else 40, 16)).sum().backward()
    if batch % 4 == 0:
        optimizer.step()
""")

    assert (result.causes, result.finding["step"]) == (["long-batch"], 13)


@pytest.mark.variant
def test_evaluation_with_gradients(project):
    faulty = project.run_faulty(f"""{DEEP_MODEL}
def validate():
    model.eval()
    score = model(torch.randn(40_000, 16)).mean().item()
    model.train()
for step in range(1, 21):
    train_on(torch.randn(64, 16))
    if step % 10 == 0:
        validate()
""")

    assert faulty.causes == ["grad-in-eval"]
    assert faulty.finding["location"] == project.line_of("score =")
    project.assert_cured(faulty)


@pytest.mark.variant
def test_evaluation_that_keeps_every_logit(project):
    faulty = project.run_faulty("""
        import ctypes, torch
        from torch import nn
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD, or the heap keeps a varying part of what is freed
        model = nn.Linear(16, 8192)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        @torch.no_grad()
        def evaluate():
            outputs = []
            for batch in range(40):
                outputs.append(model(torch.randn(128, 16)))
            print(torch.cat(outputs).argmax(-1).sum())
        for step in range(5):
            model(torch.randn(128, 16)).sum().backward()
            optimizer.step()
        evaluate()
    """)

    assert faulty.causes == ["eval-accumulation"]
    assert faulty.finding["holder"] == "evaluate(): outputs"
    project.assert_cured(faulty)


@pytest.mark.variant
def test_a_metric_that_is_never_reset(project):
    faulty = project.run_faulty(
        with_prelude("""
        class Metric:
            def __init__(self): self.scores, self.labels = [], []
            def update(self, scores):
                self.scores.append(scores)
                self.labels.append(torch.ones(len(scores), 1, dtype=torch.uint8))
        metric, wide = Metric(), nn.Linear(32, 2**16)
        for epoch in range(12):
            train_step()
            with torch.no_grad():
                for batch in range(6):
                    metric.update(wide(torch.ones(16, 32)))
            print(len(metric.scores))
        """)
    )

    assert (faulty.causes, faulty.finding["holder"]) == (["eval-accumulation"], "metric.scores")
    assert faulty.finding["fix"].endswith("metric.scores.clear()")


WORKERS = """
import time
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
class Captions(Dataset):
    def __init__(self):
        self.rows = [{"text": f"{index:0400}", "label": index % 2} for index in range(200_000)]
        self.ready = True
    def __len__(self):
        return len(self.rows) // 5
    def __getitem__(self, index):
        if index % 400 == 0:
            time.sleep(0.08)
        row = self.rows[index * 5]
        return float(len(row["text"])), row["label"]
model = nn.Linear(1, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
loader = DataLoader(Captions(), batch_size=200, shuffle=True, num_workers=4)
for epoch in range(2):
    for lengths, labels in loader:
        nn.functional.cross_entropy(model(lengths.float()[:, None]), labels).backward()
        optimizer.step()
"""


@pytest.mark.variant
def test_workers_that_copy_a_list_of_records(project):
    faulty = project.run_faulty(WORKERS)

    assert faulty.causes == ["worker-copy-on-write"]
    assert faulty.finding["holder"] == "Captions.rows"
    assert "fell at each of the 2 starts of the workers" in " ".join(faulty.finding["evidence"])
    project.assert_cured(faulty)


@pytest.mark.variant
def test_a_cache_inside_workers_is_a_leak_and_not_a_copy(project):
    result = project.run(
        with_prelude("""
        import time
        class Clips(torch.utils.data.Dataset):
            decoded = {}
            def __len__(self): return 400
            def __getitem__(self, index):
                time.sleep(0.025)
                self.decoded[index] = torch.ones(2**18)
                return index
        for _ in torch.utils.data.DataLoader(Clips(), batch_size=4, num_workers=2):
            train_step()
        """)
    )

    assert result.causes == ["leak"]
    assert "DataLoader workers" in result.finding["summary"]
    assert result.finding["bytes"] > 200 * MIB


@pytest.mark.variant
def test_spawned_workers_each_get_a_copy(project):
    result = project.run("""
        import time
        import torch
        if __name__ == "__main__":
            paths = [f"{index:0300}" for index in range(300_000)]
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            loader = torch.utils.data.DataLoader(paths, 10_000, num_workers=2, multiprocessing_context="spawn")
            for batch in loader:
                model(torch.ones(1)).backward()
                optimizer.step()
                time.sleep(0.05)
    """)

    assert (result.causes, result.finding["holder"]) == (["worker-copy-on-write"], "paths")
    assert len(result.records("process")) == 1
