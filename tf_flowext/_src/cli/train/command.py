"""`tf-flowext train`, from the data to the figure."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_flowext import applications, datasets, evaluation
from tf_flowext._src.base import arguments
from tf_flowext._src.cli import figures
from tf_flowext._src.cli.errors import CommandError, reporting
from tf_flowext._src.cli.train import folder as folders
from tf_flowext._src.cli.train import recipe
from tf_flowext._src.cli.train import settings as run_settings
from tf_flowext._src.cli.train.monitor import Monitor
from tf_flowext._src.cli.train.settings import Settings
from tf_flowext._src.datasets import recordio
from tf_flowext.keras import Verification

_MOST_HELD_OUT, _MOST_PAIRS = 1000, 6000


def run(options: argparse.Namespace) -> None:
    """Trains, or resumes."""
    with reporting("train"):
        folder, given = folders.RunFolder(options.out), _given(options)
        everyone = datasets.load_identities(options.data)
        data, devices = folders.describe(everyone), recipe.gpus()
        earlier = folder.earlier_settings(given, data)
        given = earlier or _with_the_network_s_own(given)
        if "validate" not in given:
            given["validate"] = _bins_beside(options.data)
        identities, held_out = everyone, None
        if not given["validate"]:
            identities, held_out = _held_out(everyone, given.get("seed", 0))
        counts = identities.num_examples, identities.num_classes
        settings = run_settings.completed(given, *counts, len(devices) or 1)
        sets = _validation_sets(settings, held_out)
        rounds, length = settings.rounds(identities.num_examples)

        keras.utils.set_random_seed(settings.seed)
        with recipe.on(devices):
            backbone = recipe.network(settings)
            model = recipe.compiled(settings, backbone, identities.num_classes, rounds * length)
        if not identities.is_aligned_here:
            applications.check_crops(backbone, identities.image_shapes(32))
        if not earlier:
            folder.start(settings, data, identities.names)
        history = folder.restore(model)

    print(f"data: {counts[0]:,} images of {counts[1]:,} identities")
    print("validation:", ", ".join(f"{each.name} ({len(each.same):,} pairs)" for each in sets))
    print(
        f"training: {settings.backbone} at {settings.size} pixels, {rounds * length:,} steps of "
        f"{settings.batch_size}, on {f'{len(devices)} GPU(s)' if devices else 'the CPU'}",
        flush=True,
    )
    if history.step:
        print(f"resumed: after step {history.step:,}", flush=True)
    checks = [Verification(pairs, mirror=settings.mirror) for pairs in sets]
    monitor = Monitor(folder, history, [x.name for x in sets], rounds * length, settings.batch_size)
    with reporting("train"), monitor.progress:
        model.fit(
            recipe.batches(settings, identities, history.step, rounds * length),
            epochs=rounds,
            initial_epoch=history.step // length,
            steps_per_epoch=length,
            callbacks=[*checks, monitor],
            shuffle=False,
            verbose=0,
        )
    if skipped := len(identities.skipped):
        print(f"skipped: {skipped:,} unreadable image(s)")
    with reporting("train"):
        _report(folder, history, sets, settings.mirror)


def _given(options: argparse.Namespace) -> dict[str, Any]:
    """The settings of --config, and over them those of the flags."""
    config = run_settings.read_config(options.config) if options.config else {}
    config = {name: value for name, value in config.items() if name not in folders.RECORDS}
    flags = {name: getattr(options, name, None) for name in run_settings.NAMES}
    given = run_settings.checked(config) | run_settings.checked(flags)
    name = given.get("backbone", "small")
    if name.lower() in applications.BACKBONES:
        given |= {"backbone": name.lower()} if "backbone" in given else {}
    elif not name.endswith(".keras"):
        raise CommandError(
            f"--backbone must be a .keras file or one of {', '.join(applications.BACKBONES)}, got "
            f"{name!r}{arguments.suggestion(name, applications.BACKBONES)}"
        )
    return given


def _with_the_network_s_own(given: dict[str, Any]) -> dict[str, Any]:
    """`given` with the backbone and the sizes that a saved network fixes."""
    given, init = dict(given), given.get("init")
    if init and not Path(init).exists():
        raise CommandError(f"--init {init} does not exist")
    if init and Path(init, "settings.json").is_file() and "backbone" not in given:
        theirs = run_settings.read_config(Path(init, "settings.json"))
        if theirs.get("backbone") in applications.BACKBONES:
            return {name: theirs[name] for name in ("backbone", "size", "embedding_size")} | given
        given["backbone"] = str(Path(init, "best.keras"))
    if init and "backbone" not in given:
        if not init.endswith(".keras"):
            raise CommandError(
                f"--init {init} holds only weights; name their network with --backbone"
            )
        given["backbone"] = init
    if given.get("backbone", "").endswith(".keras"):
        shapes = [
            tuple(x.shape)
            for x in getattr(recipe.saved_network(given["backbone"]), "inputs", None) or ()
        ]
        for shape in shapes:
            side = given.get("size") or (shape[1] if len(shape) == 4 else None) or 112
            if len(shapes) > 1 or not tf.TensorShape(shape).is_compatible_with(
                [None, side, side, 3]
            ):
                raise CommandError(
                    f"{given['backbone']} must take RGB images of shape {(None, side, side, 3)}, but "
                    f"takes {', '.join(map(str, shapes))}"
                )
            given["size"] = side
    return given


def _bins_beside(data: Path) -> list[str]:
    """The verification files that lie beside a RecordIO file."""
    if (records := recordio.find(data)) is None:
        return []
    files = sorted(records.absolute().parent.iterdir())
    return [str(x) for x in files if x.suffix.lower() == ".bin" and not x.name.startswith(".")]


def _held_out(
    everyone: datasets.Identities, seed: int
) -> tuple[datasets.Identities, datasets.Identities]:
    """The identities to train on, and a tenth to validate on."""
    if everyone.num_classes < 4:
        raise CommandError(
            f"without --validate, the data needs 4 or more identities, to hold 2 out; it has "
            f"{everyone.num_classes}"
        )
    return everyone.hold_out(min(max(everyone.num_classes // 10, 2), _MOST_HELD_OUT), seed)


def _validation_sets(
    settings: Settings, held_out: datasets.Identities | None
) -> list[datasets.Pairs]:
    def drawn(identities: datasets.Identities, name: str) -> datasets.Pairs:
        count = min(max(4 * identities.num_examples, 20), _MOST_PAIRS)
        return dataclasses.replace(identities.pairs(count, settings.size, settings.seed), name=name)

    sets = [drawn(held_out, "held_out")] if held_out else []
    for path in map(Path, settings.validate):
        if path.is_dir():
            sets.append(drawn(datasets.load_identities(path), path.resolve().name))
        else:
            sets.append(datasets.load_pairs(path, size=settings.size))
    names = [each.name for each in sets]
    return [
        dataclasses.replace(each, name=f"{each.name}_{index + 1}")
        if names.count(each.name) > 1
        else each
        for index, each in enumerate(sets)
    ]


def _report(
    folder: folders.RunFolder,
    history: folders.History,
    sets: Sequence[datasets.Pairs],
    mirror: bool,
) -> None:
    """Draws the loss and the best model's ROC, and names the results."""
    best, (step, accuracy) = evaluation.load_model(folder.best), history.best
    curves = {x.name: evaluation.roc(evaluation.pair_scores(best, x, mirror), x.same) for x in sets}
    verdict = f"verification accuracy: {accuracy:.2%}, at step {step:,}"
    with figures.drawing(folder.path / "figure.png", verdict, (10, 4.2)) as figure:
        left, right = figure.subplots(1, 2)
        figures.loss_curve(left, *zip(*history.losses, strict=True))
        figures.roc_curves(right, curves)
    print(f"model: {folder.best}\nfigure: {folder.path / 'figure.png'}\n{verdict}")
