"""Finds the guidance scale at which a text-to-image pipeline has its best FID.

    python text_to_image.py PIPELINE captions.txt coco/val2014 -n 30000

Every scale gets the same noise and prompts, and the reference is extracted once. With
FIDFLEET_BROKER and FIDFLEET_STORE set, the same script runs on a fleet.
"""

import argparse

import fidfleet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pipeline", help="a diffusers folder, or a name on the hub")
parser.add_argument("prompts", help="one on each line")
parser.add_argument("reference")
parser.add_argument("-n", type=int, default=30_000)
parser.add_argument("--steps", type=int, default=25)
parser.add_argument("--size", type=int, default=256, help="both sets are cropped to this")
options = parser.parse_args()

results = {
    guidance: fidfleet.score(
        generator="diffusers",
        checkpoint=options.pipeline,
        options={"guidance": guidance, "steps": options.steps},
        prompts=options.prompts,
        n=options.n,
        prepare=f"adm:{options.size}",
        reference=options.reference,
        reference_prepare=f"adm:{options.size}",
    )
    for guidance in (1.5, 3.0, 7.5)
}
best = min(results.values(), key=lambda result: result.fid)
for guidance, result in results.items():
    worse = fidfleet.compare(best, result).verdict == "a"
    standing = "best" if result is best else "worse" if worse else "as good, within noise"
    print(f"guidance {guidance}: FID {result.metrics['fid']}, {standing}")
