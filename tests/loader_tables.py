"""`python -m tests.loader_tables`: writes what prep/data knows of transformers and diffusers.

The sources are parsed, since importing every model takes minutes. diffusers is one of the peers.
"""

import ast
import importlib.util
import json
import re
from pathlib import Path

DATA = Path(__file__).parents[1] / "prep/data"


def _assignments(path, name):
    source = path.read_text()
    classes = (
        (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)) if name in source else ()
    )
    for each in classes:
        for node in each.body:
            named = isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name
            if named and isinstance(node.value, ast.List | ast.Set | ast.Constant):
                yield each.name, ast.literal_eval(node.value)


def _models(package):
    return Path(importlib.util.find_spec(package).origin).parent / "models"


def float32_modules():
    """List the modules that each architecture keeps in float32."""
    found = {}
    for path in _models("transformers").glob("*/modeling_*.py"):
        modules = {
            each for _, kept in _assignments(path, "_keep_in_fp32_modules_strict") for each in kept or ()
        }
        if modules:
            found[path.parent.name] = sorted(modules)
    for path in _models("diffusers").glob("*/*.py"):
        found |= {name: sorted(kept) for name, kept in _assignments(path, "_keep_in_fp32_modules") if kept}
    return dict(sorted(found.items()))


def rearranged():
    """List the patterns of the tensors that transformers cuts, joins or turns as it loads them, but for experts."""
    import transformers
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    found = {}
    for name, steps in conversion_mapping._build_checkpoint_conversion_mapping().items():
        converters = (step for step in steps if isinstance(step, WeightConverter))
        # Rows that are only permuted load right in any variant.
        reshaping = (
            step for step in converters if not all("Permute" in repr(each) for each in step.operations)
        )
        patterns = (each for step in reshaping for each in step.source_patterns)
        if patterns := {each for each in patterns if not re.search(r"experts\\?\.", each)}:
            config = getattr(
                getattr(transformers, name, None), "config_class", None
            )  # some keys name a class
            family = (each for each in CONFIG_MAPPING_NAMES if name.lower().startswith(each.replace("_", "")))
            kind = name if name.islower() else config.model_type if config else min(family, key=len)
            found.setdefault(kind, set()).update(patterns)
    return {name: sorted(patterns) for name, patterns in sorted(found.items())}


def experts():
    """Name the gate, up and down of an expert, for the architectures whose experts transformers stacks as it loads."""
    from transformers import conversion_mapping

    found = {}
    for name, steps in conversion_mapping._build_checkpoint_conversion_mapping().items():
        joining = (step for step in steps if "MergeModulelist" in repr(getattr(step, "operations", ())))
        matrices = [each.split(".")[-2] for step in joining for each in step.source_patterns]
        if name.islower() and matrices in (["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"]):
            found[name] = matrices
    return dict(sorted(found.items()))


TABLES = {"experts.json": experts, "float32_modules.json": float32_modules, "rearranged.json": rearranged}

if __name__ == "__main__":
    for file, table in TABLES.items():
        lines = (f" {json.dumps(name)}: {json.dumps(modules)}" for name, modules in table().items())
        (DATA / file).write_text("{\n" + ",\n".join(lines) + "\n}\n")
