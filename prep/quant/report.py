"""The summary figures, warnings and report sections of checkpoint artifacts."""

import re
from collections.abc import Iterator

from prep.checkpoints.names import index_name, mmgp_warnings
from prep.core.headlines import Headline
from prep.core.quantities import count_of, show_size
from prep.core.sections import Bars, Figures, Section, Table
from prep.core.untrusted import some
from prep.engine.manifest import Manifest
from prep.ggml.mixes import MIXES, READERS
from prep.quant.variants import VARIANTS

_LISTED = 30


def figures(manifest: Manifest) -> Figures:
    stats = manifest.stats
    left_out = {"not copied": some(stats["left_out"], _LISTED)} if stats.get("left_out") else {}
    if "tensors" not in stats:
        return left_out
    found = {"tensors": f"{stats['tensors']:,} in {show_size(stats['tensor_bytes'])}"}
    found |= {name.replace("_", " "): stats[name] for name in ("state", "not_read") if name in stats}
    if repairs := stats.get("repairs"):
        found["fitted"] = "; ".join(repairs)
    for number, adapter in enumerate(adapters := stats.get("adapters", ()), 1):
        found[f"adapter {number}" if len(adapters) > 1 else "adapter"] = adapter
    if "vocab_size" in stats:
        found["vocabulary"] = f"resized to {stats['vocab_size']:,} tokens"
    if "tokenizer" in stats:
        found["tokenizer"] = stats["tokenizer"]
    if stats.get("dequantised"):
        found["dequantised"] = count_of(stats["dequantised"], "weight")
    if stats.get("quantised"):
        found["quantised"] = (
            f"{count_of(stats['quantised'], 'layer')}, {sum(count for _, count in stats['left']):,} left"
        )
        found["relative error"] = f"mean {stats['mean_error']:.3%}, worst {stats['max_error']:.3%}"
    found |= {
        name.replace("_", " "): str(stats[name]) for name in ("group_size", "float_type") if name in stats
    }
    if counts := stats.get("calibration"):
        found["calibrated"] = (
            "{calibrated:,} of {layers:,} layers, on {tokens:,} tokens in {samples:,} samples".format(
                **counts
            )
        )
    if stats.get("uncast"):
        found["not cast"] = some(stats["uncast"], 3)
    if stats.get("variant") in VARIANTS:
        found["read by"] = VARIANTS[stats["variant"]].readers
    if stats.get("variant") in MIXES:
        found["types"] = ", ".join(f"{count:,} {name}" for name, count in stats["types"].items())
        found["bits per weight"] = f"{8 * stats['tensor_bytes'] / stats['values']:.2f}"
        found["read by"] = READERS
    if "unread_by_transformers" in stats:
        found["read by"] = "vLLM"
    if stats.get("head_ignored_by_vllm") or stats.get("mixers_unread_by_vllm"):
        found["read by"] = "transformers, not vLLM"
    if "bytes_saved" in stats:
        found["saved"] = f"{show_size(stats['bytes_saved'])} of {show_size(stats['source_bytes'])}"
    return found | left_out


def headlines(manifest: Manifest) -> Iterator[Headline]:
    if "tensors" not in (stats := manifest.stats):
        return
    yield Headline("size", manifest.bytes, "bytes")
    if "variant" not in stats:
        yield Headline("tensors", stats["tensors"])
        yield Headline("files", len(manifest.files))
    if stats.get("quantised"):
        yield Headline("mean error", stats["mean_error"], "%")
        yield Headline("worst error", stats["max_error"], "%")
    if stats.get("variant") in MIXES:
        yield Headline("bits per weight", 8 * stats["tensor_bytes"] / stats["values"])
    if "bytes_saved" in stats:
        yield Headline("saved", stats["bytes_saved"], "bytes")


def warnings(manifest: Manifest) -> Iterator[str]:
    stats = manifest.stats
    yield from stats.get("input_warnings", ())
    yield from mmgp_warnings(entry.path for entry in manifest.files)
    yield from stats.get("adapter_warnings", ())
    if stats.get("head_ignored_by_vllm"):
        yield (
            "vLLM does not read this folder: it ties this architecture's head to the embedding whatever the config "
            "says, and here they are untied. transformers reads it."
        )
    if stats.get("mixers_unread_by_vllm"):
        yield "vLLM does not read this folder: it takes Mamba's mixers only unquantised. transformers reads it."
    if misread := stats.get("unread_by_transformers"):
        yield (
            f"transformers would misread {misread} in {stats['variant']}, so the config makes it refuse this folder. "
            "Serve it with vLLM. For transformers, choose another variant"
            + (
                ", or leave the experts with split_experts=false."
                if manifest.settings.get("split_experts")
                else "."
            )
        )
    if any(entry.path == index_name("adapter_model") for entry in manifest.files):
        yield "PEFT does not load a sharded adapter. Join the shards with task=merge before loading it."
    if count := stats.get("fused_experts"):
        share = stats["fused_expert_bytes"] / stats["tensor_bytes"]
        yield (
            f"{stats['variant']} leaves {count:,} fused expert weights unquantised, {share:.0%} of its bytes: "
            "the format holds only 2-D weights."
        )
    if misfits := stats.get("misfits"):
        advice = " A smaller group_size may fit them." if VARIANTS[stats["variant"]].takes_group_size else ""
        listed = some([f"{layer} ({reason})" for layer, reason in misfits], 3)
        yield f"{stats['variant']} leaves {count_of(len(misfits), 'layer')} unquantised: {listed}.{advice}"
    if counts := stats.get("calibration"):
        if unseen := counts.get("unseen", 0):
            yield (
                f"{stats['variant']} has {unseen:,} of {counts['layers']:,} layers only rounded: weights that "
                "transformers transposes or cuts as it loads them, such as Llama 4's experts, are not calibrated."
            )
        if 2 * counts["calibrated"] < (seen := counts["layers"] - unseen):
            yield (
                f"{stats['variant']} has {seen - counts['calibrated']:,} of {counts['layers']:,} layers only "
                "rounded, since calibration did no better on the text that it held out. More samples may help."
            )
    if rounded := stats.get("rounded"):
        yield (
            f"The source keeps {some(rounded, 3)} in float32 beside narrower weights, "
            f"and {stats['variant']} rounds them. If the model needs them as they are, name them in exclude."
        )


def sections(manifest: Manifest) -> list[Section]:
    stats, found = manifest.stats, list[Section]()
    if errors := stats.get("errors"):
        variant, note = stats["variant"], "The norm of the difference over the norm of the weight."
        layers, percent = _from_block([layer for layer, _ in errors]), [100 * error for _, error in errors]
        found.append(Bars(f"{variant}: relative error of each layer", layers, percent, "layer", "%", note))
        worst = [[layer, f"{error:.3%}"] for layer, error in sorted(errors, key=lambda pair: -pair[1])[:5]]
        found.append(Table(f"{variant}: the worst layers", ["layer", "relative error"], worst))
        if stats["left"]:
            found.append(Table(f"{variant}: layers left as they were", ["reason", "layers"], stats["left"]))
        if misfits := stats.get("misfits"):
            found.append(Table(f"{variant}: layers that do not fit the format", ["layer", "reason"], misfits))
    sizes = {entry.path: entry.info["tensor_bytes"] / 1e6 for entry in manifest.files if entry.info}
    if len(sizes) > 1:
        found.append(
            Bars(
                f"{manifest.name}: tensor bytes of each file", list(sizes), list(sizes.values()), "file", "MB"
            )
        )
    return found


def _from_block(layers: list[str]) -> list[str]:
    """Shorten layer names to start at their block's number, unless two would then be the same."""
    short = [re.sub(r"^\D*\.(?=\d+\.)", "", layer) for layer in layers]
    return short if len(set(short)) == len(short) else layers
