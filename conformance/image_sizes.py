"""Compares each family's count of an image's embeddings with that of `transformers`' image processor."""

import json
import subprocess
from pathlib import Path
from random import Random

import click

from conformance import engine
from conformance.cases.values import Json
from conformance.suites import MissingModel, folder_of
from tokend.errors import InvalidInput
from tokend.text.image_family import ImageFamily
from tokend.text.loading import load_model


def _gemma3(random: Random) -> Json:
    return {
        "do_pan_and_scan": random.random() < 0.9,
        "pan_and_scan_min_crop_size": random.choice([256, 256, 20, 500]),
        "pan_and_scan_max_num_crops": random.choice([4, 4, 1, 2, 7]),
        "pan_and_scan_min_ratio_to_activate": random.choice([1.2, 1.2, 1.0, 2.5]),
    }


def _gemma4(random: Random) -> Json:
    return random.choice([{}, {"max_soft_tokens": random.choice([70, 140, 280, 560, 1120])}])


def _qwen_vl(random: Random) -> Json:
    least = random.choice([1024, 3136, 65536, 300_000])
    most = least * random.choice([1, 3, 40])
    bounds = {"min_pixels": least, "max_pixels": most}
    return random.choice([{}, {}, bounds, {"size": {"shortest_edge": least, "longest_edge": most}}])


_KWARGS = {"gemma3vision": _gemma3, "gemma4": _gemma4, "qwen3vl": _qwen_vl}


def _size(random: Random) -> tuple[int, int]:
    """Rounding decides at whole ratios, and at multiples of a patch."""
    free = [round(13_000 ** random.random()) for _ in range(2)]
    photo = [random.randint(200, 4100) for _ in range(2)]
    aligned = [random.choice([16, 48]) * random.randint(1, 90) + random.randint(-1, 1) for _ in range(2)]
    unit = random.randint(1, 600)
    ratio = [unit * random.randint(1, 16) for _ in range(2)]
    width, height = random.choice([free, photo, aligned, ratio])
    return width, height


def _ours(family: ImageFamily, kwargs: Json, width: int, height: int) -> int | None:
    try:
        return family.with_kwargs(kwargs).count(width, height)
    except InvalidInput:
        return None


def _differences(model: str, count: int) -> int:
    folder, random = folder_of(model), Random(model)
    cases = [(_KWARGS[model](random), *_size(random)) for _ in range(count)]
    script = Path(__file__).with_name("image_processor.py")
    # -P keeps this folder's modules off the path.
    command = [f"{engine.environment()}/bin/python", "-P", "-Wignore", str(script), str(folder)]
    done = subprocess.run(command, input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True)
    theirs = json.loads(done.stdout)
    family = load_model(str(folder)).image_family
    assert isinstance(family, ImageFamily), family
    ours = [_ours(family, *case) for case in cases]
    different = [row for row in zip(cases, ours, theirs, strict=True) if row[1] != row[2]]
    for row in different[:5]:
        click.echo("  {}: tokend {}, transformers {}".format(*row))
    click.echo(f"{model}: {count - len(different)} of {count} are the same, {theirs.count(None)} as refusals")
    return len(different)


@click.command(help=__doc__)
@click.option("--count", type=click.IntRange(1), default=5000, show_default=True, help="Sizes a family.")
def main(count: int) -> None:
    try:
        raise SystemExit(1 if sum(_differences(model, count) for model in _KWARGS) else 0)
    except MissingModel as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
