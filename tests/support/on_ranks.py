"""Run by torchrun: scores in many ways on every rank, and writes what each rank saw as JSON.

Each rank works in a folder of its own, with its own store and cache, as if on its own machine.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.utils import data

import fidfleet
import standins
from making import pictures, write_folder
from small_gan import REFERENCE, chw, model

N, IMAGES = 130, pictures(50)
ROOT, RANK, RANKS = Path.cwd(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
extracted, sent = [], []


def score(samples=None, reference=REFERENCE, **options):
    extracted.clear()
    result = fidfleet.score(samples, reference=reference, distributed=True, **options)
    return summary(result)


def summary(result):
    return dict(
        job=result.job,
        scores=result.flat_dict(),
        counts=[result.samples.count, result.reference.count],
        reference=result.reference.id,
        notes=result.notes,
        extracted=sum(extracted),
    )


def sampled(network, noise=lambda batch: batch.noise(16), n=N, **options):
    calls = []

    def sample(batch):
        calls.append(list(batch.indices))
        return network(noise(batch))

    return score(generator=sample, n=n, batch_size=10, **options) | dict(calls=calls)


def sharded():
    mesh = distributed.init_device_mesh("cpu", (RANKS,))
    return fully_shard(model(), mesh=mesh, reshard_after_forward=True)


def live():
    return sampled(model(), metrics="kid,precision")


def global_noise():
    return sampled(model(), lambda batch: torch.randn(len(batch), 16))


def ddp():
    return sampled(torch.nn.parallel.DistributedDataParallel(model()))


def fsdp():
    return sampled(sharded())


def fsdp_with_empty_ranks():
    return sampled(sharded(), n=8)


def checkpoint():
    return score(generator="small_gan:load", checkpoint=ROOT / "g.pt", n=N, shard_size=25)


def folder_on_every_rank():
    return score(IMAGES, write_folder(Path("real"), REFERENCE), shard_size=5, protocol="tiny")


def folder_on_rank_0():
    if RANK == 0:
        write_folder(Path("only"), REFERENCE[::-1])
    return score(IMAGES, "only")


def padding_loader():
    sampler = data.DistributedSampler(chw(IMAGES[:47]))
    return score(data.DataLoader(sampler.dataset, 4, sampler=sampler))


def dataset_seen_before():
    score(IMAGES, data.TensorDataset(chw(REFERENCE)), shard_size=4)
    return score(IMAGES, data.TensorDataset(chw(REFERENCE)), shard_size=4)


def accelerates_loader():
    from accelerate.data_loader import prepare_data_loader

    loader = data.DataLoader(chw(IMAGES[:47]), 4, shuffle=True)
    return score(prepare_data_loader(loader, num_processes=RANKS, process_index=RANK))


def own_parts():
    return score(chw(IMAGES[RANK::RANKS]), iter(chw(REFERENCE[RANK::RANKS]).split(4)))


def same_iterator():
    return score(iter(chw([*IMAGES, *REFERENCE]).split(7)), n=50)


def uneven_scorer():
    """The last of three ranks has no samples, and at first all give the same real images."""
    scorer = fidfleet.Scorer(distributed=True)
    scorer.update(chw(REFERENCE[:27]), real=True)
    scorer.update(chw(pictures(9, seed=RANK + 5)))
    with torch.inference_mode():
        scorer.compute()
    scorer.reset()
    extracted.clear()
    scorer.update(chw(REFERENCE[27:][RANK::RANKS]), real=True)
    own = [IMAGES] if RANKS == 1 else [IMAGES[:41], IMAGES[41:], IMAGES[:0]]
    for image in own[RANK]:
        scorer.update(image[None])
    return summary(scorer.compute())


def alone():
    """Without distributed=True, one rank may score while the others do not."""
    return RANK == 0 and summary(fidfleet.score(iter([IMAGES]), reference=REFERENCE))


def large_images():
    sent.clear()
    score(generator=lambda batch: batch.noise(3, 64, 64).tanh(), n=300, reference=REFERENCE)
    return sum(sent)


def generator_fails():
    def sample(batch):
        assert not (RANK == RANKS - 1 and batch.indices.start > 100), "the last rank's fault"
        return batch.noise(3, 8, 8).tanh()

    return score(generator=sample, n=N, batch_size=10)


def nan_from_a_sharded_model():
    """Rank 0's fault is found only at the end of a shard, and no rank may be left in the model."""
    network = sharded()

    def sample(batch):
        return network(batch.noise(16)) * (torch.nan if batch.indices.start == 10 else 1)

    return score(generator=sample, n=N, batch_size=10, shard_size=20)


def fails_long_before_the_others_finish():
    from fidfleet.run.live import ranks

    def sample(batch):
        assert RANK != RANKS - 1, "the last rank's fault"
        time.sleep(1)
        return batch.noise(3, 8, 8).tanh()

    with mock.patch.object(ranks, "_FAILED_RANK_WAITS_SECONDS", 0.1):
        return score(generator=sample, n=N, batch_size=10)


def update_fails():
    scorer = fidfleet.Scorer(REFERENCE, distributed=True)
    scorer.update(torch.rand(5, 3, 8, 8) * (torch.nan if RANK == RANKS - 1 else 1))
    return summary(scorer.compute())


def reference_is_missing():
    return score(IMAGES, "nowhere")


def seeds_differ():
    return sampled(model(), seed=RANK)


def files_differ():
    return score(write_folder(Path("own"), IMAGES[RANK::RANKS]))


def own_files_are_missing():
    return score("own" if RANK == 0 else "gone")


def only_rank_0_has_a_reference():
    return fidfleet.Scorer(None if RANK else iter([REFERENCE]), distributed=True).compute()


def drop_in():
    from fidfleet.integrations.torchmetrics import FrechetInceptionDistance

    metric = FrechetInceptionDistance(feature_extractor_weights_path=str(ROOT / "weights.pth"))
    metric.update(chw(IMAGES[:5][RANK::RANKS]), real=False)
    metric.update(chw(REFERENCE[:2][RANK::RANKS]), real=True)
    return metric.compute().item()


def fails_inside_a_sharded_model():
    """The other ranks wait inside the model for the last, until its process ends."""
    from fidfleet.run.live import ranks

    ranks._FAILED_RANK_WAITS_SECONDS = 1
    network = sharded()

    def sample(batch):
        assert not (RANK == RANKS - 1 and batch.indices.start > 100), "the last rank's fault"
        return network(batch.noise(16))

    return score(generator=sample, n=N, batch_size=10)


def count_work():
    load, send = standins.load_tiny, distributed.send_object_list

    def load_counting(*arguments):
        network = load(*arguments)
        return lambda images: extracted.append(len(images) * bool(images.std())) or network(images)

    def send_counting(objects, *arguments):
        sent.extend(len(each[1]) for each in objects if each)
        return send(objects, *arguments)

    standins.load_tiny, distributed.send_object_list = load_counting, send_counting


if __name__ == "__main__":
    (own := ROOT / f"rank-{RANK}").mkdir()
    os.chdir(own)
    os.environ.update(FIDFLEET_STORE=str(own / "store"), FIDFLEET_CACHE=str(own / "cache"))
    distributed.init_process_group("gloo")
    count_work()
    seen = {}
    for name in sys.argv[1:]:
        gc.freeze()  # or the collection that ends each job would walk all of torch
        try:
            seen[name] = globals()[name]()
        except fidfleet.FidfleetError as error:
            seen[name] = f"{type(error).__name__}: {error}"
    Path("seen.json").write_text(json.dumps(seen))
    distributed.destroy_process_group()
