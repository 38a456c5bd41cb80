"""llama-server from conda-forge, with SmolLM2-135M-Instruct (Apache 2.0, by Hugging Face) converted for it."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
from pathlib import Path

import gguf
import httpx2
import numpy
from harness import until
from huggingface_hub import hf_hub_download

from fanfold.local import programs
from fanfold.local.system import to_stderr

REPOSITORY, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "main"
LLAMA_CPP_BUILD = 9222


def _file(name):
    return Path(hf_hub_download(REPOSITORY, name, revision=REVISION))


def _tensors():
    """numpy has no bfloat16, which is the upper half of a float32."""
    data = _file("model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            assert entry["dtype"] == "BF16"
            halves = numpy.frombuffer(data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]], "<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def _convert(path):
    """llama.cpp's own converter needs PyTorch."""
    config, chat, tokenizer = (
        json.loads(_file(f"{name}.json").read_text()) for name in ("config", "tokenizer_config", "tokenizer")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.astype("<f2") if tensor.ndim == 2 else tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _weights():
    folder = programs.cache() / "smollm2-135m-instruct"
    with programs.filling(folder) as empty:
        if empty:
            _convert(folder / "model.gguf")
    return folder / "model.gguf"


@contextlib.contextmanager
def llama_server(log):
    """Gives its URL. It reuses no prompt, since its counters would leave out the tokens that it reused."""
    program = shutil.which("llama-server")
    program = program or programs.from_conda_forge("llama.cpp", LLAMA_CPP_BUILD, to_stderr) / "bin/llama-server"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --metrics --no-webui --no-cache-prompt --threads 1 --temp 0"
    command = [program, "--model", _weights(), "--ctx-size", "4096", *options.split()]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        url = f"http://127.0.0.1:{port}"

        def is_ready():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx2.TransportError):
                return httpx2.get(f"{url}/health", trust_env=False).is_success

        try:
            until(is_ready, 120)
            yield url
        finally:
            process.terminate()


def counted_tokens(url):
    """What the server has read and written since it started."""
    metrics = httpx2.get(f"{url}/metrics", trust_env=False).text
    names = "prompt_tokens_total", "tokens_predicted_total"
    return tuple(int(float(re.search(rf"^llamacpp:{name} (\S+)", metrics, re.MULTILINE)[1])) for name in names)
