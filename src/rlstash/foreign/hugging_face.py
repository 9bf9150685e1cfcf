"""Hugging Face's folders: a model in one file or in shards, a peft adapter, and a Trainer's checkpoint."""

import json
import re
from dataclasses import replace
from typing import Any

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, warn
from rlstash.foreign import numbered
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, as_step, fields, numbers
from rlstash.foreign.settings import json_settings
from rlstash.text import quoted
from rlstash.tree.pretrained import ADAPTER_CONFIG, CONFIG, CONFIGS, GENERATION_CONFIG, IN_A_CONFIG

# In the order in which `from_pretrained` looks for them.
_MODELS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
_ADAPTERS = "adapter_model.safetensors", "adapter_model.bin"
_INDEX = re.compile(r".+\.(safetensors|bin)\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(.+)-\d+-of-(?!0*1\.)\d+\.(safetensors|bin)")  # one of one is whole
_TRAINER_STATE = "trainer_state.json"
# A tokenizer, a processor, and a model's own code.
_SIDE_FILE = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens_map|chat_template|spiece|sentencepiece)[\w.]*"
    r"|\w*processor_config\.json|(modeling|configuration|tokenization|processing)_\w+\.py"
)
_COMPARED_BYTES = 1 << 20


def is_model(folder: InputFolder) -> bool:
    """Say whether the folder stands for one model, whole or not. One that also has numbered checkpoints means those."""
    if "checkpoints/" in folder or not _looks_like_a_model(folder):
        return False
    # DeepSpeed puts a numbered folder of its own into a Trainer's checkpoint.
    return all(_TRAINER_STATE in folder and name.startswith("global_step") for name in numbered.series(folder).values())


def _looks_like_a_model(folder: InputFolder) -> bool:
    found = weight_files(folder)
    if not found:
        return GENERATION_CONFIG in folder and not numbered.candidates(folder)  # its weights are written last
    if any(name in folder for name in _ADAPTERS) and found[0] not in _ADAPTERS:  # either may be meant
        return False
    is_sharded = any(_INDEX.fullmatch(name) or _SHARD.fullmatch(name) for name in found)
    return is_sharded or any(name in folder for name in (*CONFIGS, _TRAINER_STATE))


def weight_files(folder: InputFolder) -> list[str]:
    """Return the names of its weights, indexes and shards, with the one to start from first."""
    usual = [name for name in (*_MODELS, *_ADAPTERS) if name in folder]
    indexes = [name for name in folder.names if _INDEX.fullmatch(name) and name not in usual]
    return usual + indexes + [name for name in folder.names if _SHARD.fullmatch(name)]


def read_folder(folder: InputFolder, read_file: FileReader) -> Foreign:
    name = _first_file(folder)
    if _INDEX.fullmatch(name):
        return read_index(folder.file(name), folder.file(name).json(), folder, read_file)
    return _with_notes(read_file(folder.file(name)), folder)


def _first_file(folder: InputFolder) -> str:
    found = weight_files(folder)
    if not found:
        raise folder.incomplete(_MODELS[0])
    if shard := _SHARD.fullmatch(found[0]):
        raise folder.incomplete(f"{shard[1]}.{shard[2]}.index.json")
    indexes = list(filter(_INDEX.fullmatch, found))
    if found[0] not in (*_MODELS, *_ADAPTERS) and len(indexes) > 1:
        raise CheckpointNotFound(f"{folder.where} holds {quoted(indexes)}. Give the path of the one that you want.")
    return found[0]


def is_index(content: Any) -> bool:
    return isinstance(fields(content).get("weight_map"), dict)


def read_index(file: InputFile, content: Any, folder: InputFolder, read_file: FileReader) -> Foreign:
    """Join the shards that an index names. As in `from_pretrained`, a tensor that it does not list counts too."""
    if not is_index(content) or not content["weight_map"]:
        raise CorruptCheckpoint(f"{file.where} is damaged: it lists no tensors. Copy or download it again.")
    places = content["weight_map"]
    for name in places.values():
        if not isinstance(name, str) or "/" in name:
            raise CorruptCheckpoint(f"{file.where} is damaged: {name!r} is not the name of a file beside it.")
    shards = {name: read_file(folder.file(name)) for name in sorted(set(places.values()))}
    tensors = {name: fields(shard.data) for name, shard in shards.items()}
    data = {key: tensor for held in tensors.values() for key, tensor in held.items()}
    for key, name in places.items():
        if key not in tensors[name]:
            raise CorruptCheckpoint(
                f"{shards[name].where} lacks {key!r}, which {file.name} says it holds. Copy or download both again."
            )
        data[key] = tensors[name][key]
    first = next(iter(shards.values()))
    return _with_notes(replace(first, where=file.where, data=data), folder)


def _with_notes(result: Foreign, folder: InputFolder) -> Foreign:
    """Add what the folder's other files say."""
    is_adapter = ADAPTER_CONFIG in folder and any(name in folder for name in _ADAPTERS)
    main = ADAPTER_CONFIG if is_adapter else CONFIG
    configs = {name: config for name in (main, GENERATION_CONFIG) if (config := json_settings(folder, name))}
    result.config = result.config | configs.get(main, {})
    if "model_type" in result.config or "peft_type" in result.config:
        files = {name: json.dumps(config) for name, config in configs.items()}
        result.config[IN_A_CONFIG] = {"": {"files": files}}
    if _TRAINER_STATE in folder:
        state = fields(folder.file(_TRAINER_STATE).json())
        result.default_step(as_step(state.get("global_step")))
        for logged in state.get("log_history") or ():
            if fields(logged).get("step") == result.step:
                result.metrics |= {name: value for name, value in numbers(logged).items() if name != "step"}
    result.side_files = lambda: side_files(folder)
    return result


def side_files(folder: InputFolder) -> dict[str, bytes]:
    """Return the configs, the tokenizer and the like."""
    names = [name for name in folder.names if name in CONFIGS or _SIDE_FILE.fullmatch(name)]
    return {name: folder.file(name).read() for name in names}


def warn_of_final_model(folder: InputFolder, newest: str) -> None:
    """A Trainer's last checkpoint is mostly the model that lies beside it. Say so where it clearly is not."""
    if not (_looks_like_a_model(folder) and newest.endswith("/") and (found := weight_files(folder))):
        return
    inside = folder.folder(newest)
    name = found[-1] if _INDEX.fullmatch(found[0]) else found[0]
    if name not in inside or inside.file(name).tail(_COMPARED_BYTES) != folder.file(name).tail(_COMPARED_BYTES):
        warn(
            f"Using the newest checkpoint, {inside.where}. The model beside it is another: "
            f"for that, open {folder.where}/{found[0]}."
        )
