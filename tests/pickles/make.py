"""Writes what a user can have saved with one release. Run it with that release installed, in an empty folder."""

import pickle
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

import oomwise
from oomwise.diagnose.findings import Forecast


def save(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def raised_by(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return error


records = oomwise.share([{"text": "a b", "ids": torch.arange(3)}, {"text": "c", "ids": torch.arange(1)}])
save("shared_list", records)
save("shared_dict", oomwise.share({"cat": 0, ("dog", 2): [1]}))

sampler = oomwise.BudgetSampler([3, 4, 5, 9] * 3, max_tokens=20, seed=1)
sampler.set_epoch(2)
loader = DataLoader(oomwise.share(range(12)), batch_sampler=sampler)
save("loader", {"loader": loader, "state": sampler.state_dict(), "batches": [batch.tolist() for batch in loader]})

save("trial_out_of_memory", raised_by(oomwise.isolated(lambda: torch.empty(2**50))))
errors = [raised_by(oomwise.share, "text"), raised_by(records.append, 1), raised_by(oomwise.load_checkpoint, "none")]
save("errors", [*errors, raised_by(oomwise.save_checkpoint, "loader.pickle/last.pt", step=0)])

log = Path("train.log")
log.write_text("CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 8.00 GiB total capacity)")
report = oomwise.explain(log)
log.unlink()
report.findings[0].forecast = Forecast("It reaches the limit at step 9.", 1.0, 9)
save("report", {"report": report, "json": report.to_dict()})

save("public_names", {name: getattr(oomwise, name) for name in oomwise.__all__})
# A whole trainer would load only with the same Lightning. This attribute is all that `protect` adds to one.
save("protection", vars(oomwise.protect(lightning.Trainer()))["_oomwise_protection"])

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2)).backward()
optimizer.step()
oomwise.save_checkpoint("checkpoint.pt", model=model, optimizer=optimizer, sampler=sampler, step=1)
oomwise.save_checkpoint("checkpoint_with_records.pt", model=model, records=records)
