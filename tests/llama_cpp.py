"""llama.cpp as `make peers` installs it: its tools, its decoders, and SmolLM2 in a form that it takes."""

import ctypes
import functools
import json
import subprocess
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

HOME = Path(__file__).parent.parent / ".peers-llama"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ToFloat = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_values", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("quantised", ctypes.c_bool),
        ("to_float", _ToFloat),
    )


def tool(name, *arguments):
    done = subprocess.run([HOME / "bin" / f"llama-{name}", *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")


@functools.cache
def _library():
    library = ctypes.CDLL(str(next((HOME / "lib").glob("libggml-base.*"))))
    library.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
    return library


def traits(type_id):
    return _library().ggml_get_type_traits(int(type_id)).contents


def to_float(type_id, data):
    kind, data = traits(type_id), bytes(data)
    if kind.name == b"f32":
        return np.frombuffer(data, np.float32)
    values = np.empty(len(data) // kind.block_bytes * kind.block_values, np.float32)
    decode = _ToFloat(("dequantize_row_q8_K", _library())) if kind.name == b"q8_K" else kind.to_float
    decode(data, values.ctypes.data, len(values))
    return values


def smollm2_weights():
    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def write_smollm2(path, blocks=30):
    """As BF16, with its vocabulary and its first `blocks` blocks."""
    config, bpe = (
        json.loads(Path(hf_hub_download(MODEL, f"{name}.json")).read_bytes())
        for name in ("config", "tokenizer")
    )
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(blocks)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(list(bpe["model"]["vocab"]))
    writer.add_token_types([1] * len(bpe["model"]["vocab"]))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in bpe["model"]["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, blocks)
    for original, weight in smollm2_weights().items():
        assert weight.dtype == ml_dtypes.bfloat16
        if not (name := names.get_name(original, try_suffixes=[".weight"])):
            continue
        if count := heads.get(name.split(".")[-2]):
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        if weight.ndim == 1:
            writer.add_tensor(name, weight.astype(np.float32))
        else:
            writer.add_tensor(name, weight.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class _ModelParameters(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 9),)


class _ContextParameters(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int32 * 40),)


class _Batch(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("arrays", ctypes.c_void_p * 6))


_QUIET = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


@functools.cache
def _llama():
    library = ctypes.CDLL(str(next((HOME / "lib").glob("libllama.*"))))
    library.llama_log_set(_QUIET, None)
    library.ggml_backend_load_all_from_path(bytes(HOME / "bin"))
    library.llama_backend_init()
    pointers = ("model_load_from_file", "init_from_model", "model_get_vocab", "model_chat_template")
    for name in pointers:
        getattr(library, f"llama_{name}").restype = ctypes.c_void_p
    library.llama_model_default_params.restype = _ModelParameters
    library.llama_context_default_params.restype = _ContextParameters
    library.llama_batch_get_one.restype = _Batch
    library.llama_get_logits_ith.restype = ctypes.POINTER(ctypes.c_float)
    library.llama_vocab_is_eog.restype = ctypes.c_bool
    return library


class Loaded:
    """A GGUF model in libllama."""

    def __init__(self, path):
        self._library = library = _llama()
        self._model = ctypes.c_void_p(
            library.llama_model_load_from_file(bytes(Path(path)), library.llama_model_default_params())
        )
        assert self._model, f"llama.cpp does not load {path}"
        self._vocabulary = ctypes.c_void_p(library.llama_model_get_vocab(self._model))

    def ids(self, text):
        data = text.encode()
        found = (ctypes.c_int32 * (len(data) + 64))()
        return found[
            : self._library.llama_tokenize(self._vocabulary, data, len(data), found, len(found), 1, 1)
        ]

    def piece(self, token):
        found = ctypes.create_string_buffer(256)
        return found[: self._library.llama_token_to_piece(self._vocabulary, token, found, len(found), 0, 1)]

    def stops_at(self, token):
        return self._library.llama_vocab_is_eog(self._vocabulary, token)

    def template(self, name=None):
        return ctypes.string_at(self._library.llama_model_chat_template(self._model, name)).decode()

    def logits(self, ids):
        """Decode one token after another on one thread, and return the logits after each."""
        library, parameters = self._library, self._library.llama_context_default_params()
        parameters.numbers[0], parameters.numbers[5], parameters.numbers[6] = 256, 1, 1  # context and threads
        context = ctypes.c_void_p(library.llama_init_from_model(self._model, parameters))
        size, rows = library.llama_vocab_n_tokens(self._vocabulary), []
        for token in map(ctypes.c_int32, ids):
            assert library.llama_decode(context, library.llama_batch_get_one(ctypes.byref(token), 1)) == 0
            rows.append(np.ctypeslib.as_array(library.llama_get_logits_ith(context, -1), [size]).copy())
        library.llama_free(context)
        return np.stack(rows)
