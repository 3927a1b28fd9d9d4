"""Under real torchrun, with no shared store, any number of ranks gives one score."""

import json
from pathlib import Path

import pytest
import torch

import fidfleet
from fidfleet.integrations.torchmetrics import FrechetInceptionDistance
from guides import ROOT
from making import pictures
from oracles import tiny_fid
from small_gan import REFERENCE, chw, model
from torchrun import torchrun

N, IMAGES = 130, pictures(50)
GENERATED = "live", "ddp", "fsdp", "global_noise", "fsdp_with_empty_ranks"
OF_IMAGES = (
    "folder_on_every_rank",
    "folder_on_rank_0",
    "own_parts",
    "same_iterator",
    "dataset_seen_before",
    "uneven_scorer",
)
LOADERS = "padding_loader", "accelerates_loader"
ERRORS = {
    "generator_fails": "the last rank's fault",
    "nan_from_a_sharded_model": "Sample 10 of sample in memory has NaN",
    "fails_long_before_the_others_finish": "the last rank's fault",
    "update_fails": "NaN",
    "reference_is_missing": "nowhere does not exist",
    "seeds_differ": "must give the same seed",
    "files_differ": "Rank 1 has other files",
    "own_files_are_missing": "gone does not exist",
    "only_rank_0_has_a_reference": "the same kind of reference",
}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_share_the_work_and_get_the_score_of_the_command(ranks, shown, real, standin_weights):
    torch.save(model().state_dict(), "g.pt")
    Path("weights.pth").symlink_to(standin_weights)
    scored = *GENERATED, *OF_IMAGES, *LOADERS, "checkpoint"
    further = "alone", "large_images", "drop_in", "fails_inside_a_sharded_model"
    # The errors come first, to show that the ranks are still in step after each.
    cases = (*ERRORS, *scored, *further) if ranks > 1 else scored
    torchrun(ranks, ROOT / "tests/support/on_ranks.py", *cases)
    everyone = [json.loads(Path(f"rank-{rank}/seen.json").read_text()) for rank in range(ranks)]

    def of(case, field):
        return [seen[case][field] for seen in everyone]

    def fid(case):
        return everyone[0][case]["scores"]["fid"]

    for case in scored:
        assert isinstance(everyone[0][case], dict), everyone[0][case]
        for field in ("job", "scores"):
            assert of(case, field) == of(case, field)[:1] * ranks, case
        assert fidfleet.status(of(case, "job")[0], store="rank-0/store").result.fid == fid(case)
    assert not any(Path(f"rank-{rank}/store").exists() for rank in range(1, ranks))

    command = f"score --generator small_gan:load --checkpoint g.pt --reference {real} -n"
    saved = shown(f"{command} {N} --metrics kid,precision")
    for name, expected in saved["metrics"].items():
        assert of("live", "scores")[0][name] == pytest.approx(expected["value"], rel=1e-4)
    stderr = saved["metrics"]["fid"]["stderr"]
    assert of("live", "scores")[0]["fid_stderr"] == pytest.approx(stderr, rel=1e-4)
    for case, rest in {
        "ddp": N,
        "fsdp": N,
        "checkpoint": N,
        "fsdp_with_empty_ranks": 8,
        "global_noise": f"{N} --option global_noise=true --batch-size 10",
    }.items():
        expected = shown(f"{command} {rest}")["metrics"]["fid"]["value"]
        assert fid(case) == pytest.approx(expected, rel=1e-4), case
    for case in (*OF_IMAGES, *LOADERS):
        count = 47 if case in LOADERS else 50
        assert of(case, "counts")[0] == [count, 30], case
        assert fid(case) == pytest.approx(tiny_fid(IMAGES[:count], REFERENCE), rel=1e-5), case

    made = [{index for call in calls for index in call} for calls in of("live", "calls")]
    assert sorted(index for share in made for index in share) == list(range(N))
    assert max(map(len, made)) < N / ranks + 10
    for case in GENERATED:
        assert len(set(map(len, of(case, "calls")))) == 1, case
    assert sum(of("live", "extracted")) == N + 30
    assert max(of("live", "extracted")) < (N + 30) / ranks + 10
    assert max(of("folder_on_every_rank", "extracted")) <= -(-50 // ranks) + 30 // ranks
    assert max(of("checkpoint", "extracted")) <= N / ranks + 30
    assert sum(of("uneven_scorer", "extracted")) == 50 + 3
    assert sum(of("dataset_seen_before", "extracted")) <= 50
    if ranks == 1:
        return

    for case, message in ERRORS.items():
        assert all(seen[case].startswith("BadInput") and message in seen[case] for seen in everyone)
    *waiting, failed = (seen["fails_inside_a_sharded_model"] for seen in everyone)
    assert "the last rank's fault" in failed
    assert all(isinstance(error, str) for error in waiting)
    assert "Only this rank's images" in everyone[0]["alone"]["notes"][-1]
    # Even a thumbnail has 3,072 bytes, and the features of one image have 256.
    assert all(0 < seen["large_images"] < 300 / ranks * 1000 for seen in everyone[1:])
    metric = FrechetInceptionDistance(feature_extractor_weights_path=str(standin_weights))
    metric.update(chw(IMAGES[:5]), real=False)
    metric.update(chw(REFERENCE[:2]), real=True)
    expected = [metric.compute().item()] * ranks
    assert [seen["drop_in"] for seen in everyone] == pytest.approx(expected, rel=1e-5)


def test_distributed_needs_a_process_group_only_under_a_launcher(monkeypatch):
    alone = fidfleet.score(IMAGES, reference=REFERENCE, distributed=True)
    assert alone.job == fidfleet.score(IMAGES, reference=REFERENCE).job
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fidfleet.BadInput, match="init_process_group"):
        fidfleet.score(IMAGES, reference=REFERENCE, distributed=True)
