"""python -m torchq, on a tiny model in a folder."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from other_tools import byte_tokenizer
from tiny_models import quantized_mixed, relative_error, tokens
from tiny_transformers import build

import torchq
from torchq._calibration import jobs, journal
from torchq._cli.main import main
from torchq._cli.prose import PROSE
from torchq._cli.sizes import byte_count
from torchq.transformers import load

pytestmark = pytest.mark.xdist_group("transformers")

TEXT = "the café sells tea\nand the tea sells the café\n" * 20


@pytest.fixture
def source(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.chdir(tmp_path)
    words = ["?", "the", "café", "sells", "tea", "and", "\n"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("float")
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 10}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained("float")
    return model


def quantize(out, *options, text=None):
    if text is not None:
        Path("text.txt").write_bytes(text)
        options += "--calibration", "text.txt"
    main(["quantize", "float", "--recipe", "int4", "--out", out, *options])
    return Path(out, "model.safetensors")


def test_it_writes_a_folder_that_loads_and_can_be_inspected(source, capsys):
    quantize("deep/out", "--skip", "*.wpe", "--device", "cpu")
    assert "6 of 10 layers quantized" in capsys.readouterr().out
    model = hf.AutoModelForCausalLM.from_pretrained("deep/out")
    assert 0 < relative_error(model(tokens())[0], source(tokens())[0]) < 0.1
    assert hf.AutoTokenizer.from_pretrained("deep/out").encode("the tea") == [1, 4]
    main(["inspect", "deep/out"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[-2] == "lm_head Linear int8 in blocks of 32; tied to transformer.wte 10x64 0 B"


@pytest.mark.parametrize("exists", [False, True])
def test_the_same_command_goes_on_after_an_interruption(source, capsys, monkeypatch, exists):
    options, real, calls = ("--recipe", "rot4", "--test-windows", "0"), jobs.quantize_weights, []

    def interrupted_once(*arguments):
        calls.append(arguments[1].rotate)
        if calls[-1] and sum(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    expected = quantize("whole", *options).read_bytes()
    monkeypatch.setattr(journal, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(jobs, "quantize_weights", interrupted_once)
    if exists:
        Path("out").mkdir()
    with pytest.raises(KeyboardInterrupt):
        quantize("out", *options)
    assert "The same command will go on" in capsys.readouterr().err
    assert quantize("out", *options).read_bytes() == expected
    assert sum(calls) == 6 + 1 and not list(Path().rglob(".torchq*"))
    main(["inspect", "out"])
    assert "rot4" in capsys.readouterr().out


def test_it_calibrates_itself_below_8_bits_and_shows_the_error(source, capsys):
    quantize("narrow")
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "The worst layers:" and "tokens of Python's manual" in lines[9]
    assert re.search(r"KL, mean +\S+ ± \S+\n.*\n +top-1 agreement +\S+%", "\n".join(lines))
    quantize("wide", "--recipe", "int8", "--test-windows", "0")
    assert "KL" not in capsys.readouterr().out
    narrow, wide = (
        hf.AutoConfig.from_pretrained(n).quantization_config for n in ("narrow", "wide")
    )
    assert narrow["quantized_with"] == {"recipe": "int4", "calibration": "auto"}
    assert wide["quantized_with"] == {"recipe": "int8"}


def test_it_fits_a_size_and_tests_on_other_windows(source, capsys):
    path = quantize("out", "--max-size", "45kB", "--windows", "2", text=TEXT.encode())
    assert 35_000 < path.stat().st_size <= 45_000
    assert "other windows of the text" in capsys.readouterr().out


def test_a_model_that_is_too_large_for_memory_gives_the_same_result(source, capsys, monkeypatch):
    from safetensors.torch import load_file

    from torchq import _memory, _platform, _quantize_model

    # A change of dtype makes each weight a copy, and no longer a view of its file.
    options = "--dtype", "bfloat16"
    expected, printed = load_file(quantize("a", *options)), capsys.readouterr().out
    Path("limit").write_text("180000\n")
    monkeypatch.setattr(_platform, "_CONTAINER_LIMIT", Path("limit"))
    mapped = []
    monkeypatch.setattr(
        _quantize_model, "check_weight", lambda _, w: mapped.append(_memory.is_mapped(w))
    )
    torch.testing.assert_close(load_file(quantize("b", *options)), expected, rtol=0, atol=0)
    assert mapped and all(mapped)
    assert capsys.readouterr().out.splitlines()[1:] == printed.splitlines()[1:]
    monkeypatch.setattr("tempfile.tempdir", "absent")
    with pytest.warns(UserWarning, match="set TMPDIR"):
        quantize("c", *options, "--test-windows", "0")


def test_a_model_that_takes_something_else_is_quantized_without_data(source, capsys):
    sizes = {"embedding_size": 32, "hidden_sizes": [32], "depths": [1], "layer_type": "basic"}
    hf.ResNetModel(hf.ResNetConfig(**sizes)).save_pretrained("float")
    assert quantize("out").exists()
    printed = capsys.readouterr()
    cause = "no image inputs can be made for this model"
    assert f"calibrated, since {cause}" in printed.err
    assert f"can't be tested on inputs: {cause}" in printed.out and "weight error" in printed.out


def test_a_test_that_cannot_run_gives_the_cause_and_keeps_the_model(source, capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise IndexError("position 33 of 32")

    monkeypatch.setattr(hf.GPT2Model, "forward", fail)
    assert quantize("out", "--calibration", "none").exists()
    assert re.search("can't be tested.*position 33", capsys.readouterr().out)


def test_an_encoder_is_tested_on_prose(source, capsys):
    tokenizer = byte_tokenizer()
    model = build("bert", vocab_size=len(tokenizer), max_position_embeddings=130)
    for part in (model, tokenizer):
        part.save_pretrained("float")
    quantize("out", "--calibration", "none", "--test-windows", "1")
    tokens = torch.tensor([tokenizer.encode(PROSE)[:128]])
    ours, theirs = (each(tokens)[0][0].log_softmax(1) for each in (load("out"), model))
    expected = (theirs.exp() * (theirs - ours)).sum(1).mean().item()
    found = re.search(r"of English.*\n +KL, mean +(\S+)", capsys.readouterr().out)[1]
    assert float(found) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *((each, 88_000_000) for each in ("88MB", "88mb", "88 Mb", "88M", "88000000", "0.088GB")),
        *[("1.5GiB", 3 << 29), ("45kB", 45_000), ("2kib", 2048), ("500B", 500)],
    ],
)
def test_sizes_are_in_bytes(text, count):
    assert byte_count(text, "--max-size") == count


def test_the_name_of_a_gguf_file_chooses_the_format(source):
    for part in (build("llama", vocab_size=600, max_position_embeddings=18), byte_tokenizer()):
        part.save_pretrained("llama")
    main(["quantize", "llama", "--out", "a.gguf", "--calibration", "none", "--test-windows", "0"])
    main(["convert", "a.gguf", "--out", "folder"])
    main(["convert", "folder", "--out", "b.GGUF"])
    assert [Path(name).read_bytes()[:4] for name in ("a.gguf", "b.GGUF")] == [b"GGUF"] * 2


@pytest.mark.parametrize(
    ("family", "options"),
    [("Llama", ["--skip", "*.v_proj"]), ("Mixtral", ["--recipe", "fp8", "--float-inputs"])],
)
def test_what_vllm_would_refuse_is_refused_before_the_weights_are_read(source, family, options):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = getattr(hf, f"{family}Config")(**sizes, architectures=[f"{family}ForCausalLM"])
    config.save_pretrained("bare")
    with pytest.raises(SystemExit, match="vLLM"):
        main(["quantize", "bare", "--out", "out", "--format", "compressed-tensors", *options])


@pytest.mark.parametrize("format", ["torchq", "compressed-tensors"])
def test_a_quantized_model_is_refused_wherever_its_settings_are(source, format):
    quantize("ours", "--calibration", "none", "--test-windows", "0")
    settings = {"quantization": {"quant_algo": "FP8"}}
    Path("float/hf_quant_config.json").write_text(json.dumps(settings))
    for name in ("ours", "float"):
        with pytest.raises(SystemExit, match="already quantized"):
            main(["quantize", name, "--out", "out", "--format", format])


def test_a_bad_destination_is_found_before_the_model_is_read(source):
    Path("file").touch()
    for out in ("file/out", "file/out.gguf", "new/" + "x" * 300, "new/" + "x" * 300 + ".gguf"):
        with pytest.raises(SystemExit, match=r"File exists|Not a directory|name too long"):
            main(["quantize", "float", "--out", out, "--calibration", "absent"])
    assert {path.name for path in Path().iterdir()} == {"float", "file"}


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_failure_while_saving_leaves_nothing(source, monkeypatch, error):
    def fail(*args):
        raise error

    monkeypatch.setattr("shutil.copyfile", fail)
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        quantize("deep/er/out", "--calibration", "none")
    assert [path.name for path in Path().iterdir()] == ["float"]


ESCAPES = "\x1b]0;title\x07\x1b[2J\r\x9b"


@pytest.mark.parametrize("command", ["quantize", "convert", "inspect"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": ESCAPES}, r"\\x1b]0;title"),
        ({"architectures": [ESCAPES]}, r"\\x1b]0;title"),
        ({"activation_function": "none"}, "damaged: KeyError: 'none'"),
        ({"architectures": [5]}, "has no class 5"),
        ({"model_type": ["gpt2"]}, "damaged"),
        ({"n_head": 0}, "damaged: ZeroDivisionError"),
    ],
)
def test_a_damaged_config_is_a_message_without_escapes(source, command, change, message):
    path = Path("float/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SystemExit, match=r"^torchq: ") as caught:
        main([command, "float", *([] if command == "inspect" else ["--out", "out"])])
    assert str(caught.value).replace("\n", "").isprintable()
    assert command != "quantize" or re.search(message, str(caught.value))


def test_what_other_libraries_print_stays_text(source):
    # transformers logs the name of a tensor that the model doesn't take.
    torch.save(source.state_dict() | {f"key{ESCAPES}": torch.ones(1)}, "float/pytorch_model.bin")
    Path("float/model.safetensors").unlink()
    Path(f"float/file{ESCAPES}.bin").touch()
    command = [sys.executable, "-m", "torchq", "quantize", Path("float").resolve()]
    command += ["--out", Path(f"out{ESCAPES}").resolve(), "--test-windows", "0"]
    root = Path(torchq.__file__).parents[1]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=root)
    printed = done.stdout.decode()
    assert done.returncode == 0, printed[-400:]
    assert all(rf"{name}\x1b]0;title" in printed for name in ("key", "file", "out"))
    assert not set("\x1b\x07\x9b") & set(printed) and "\rLoading" in printed


def test_text_calibrates_alike_however_it_was_saved(source):
    from safetensors.torch import load_file

    plain, blind = (
        load_file(p)
        for p in (quantize("a", text=TEXT.encode()), quantize("b", "--calibration", "none"))
    )
    codes = "transformer.h.0.mlp.c_fc.matrix.codes"
    assert not torch.equal(plain[codes], blind[codes])
    from_windows = quantize("c", text=TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    torch.testing.assert_close(load_file(from_windows), plain, rtol=0, atol=0)
    as_json = quantize("d", text=json.dumps({"text": TEXT}).encode())
    assert as_json.read_bytes() == from_windows.read_bytes()


def test_a_flag_keeps_inputs_floating(source, capsys):
    for out, flags in [("rounded", []), ("floating", ["--float-inputs"])]:
        quantize(out, "--calibration", "none", "--test-windows", "0", *flags)
        capsys.readouterr()
        main(["inspect", out])
        assert ("input int8" in capsys.readouterr().out) == (out == "rounded")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_command_runs_again_after_a_signal(source, number):
    Path("out").mkdir()
    program = (
        "import signal, sys, time; sys.path.insert(0, sys.argv.pop(1));"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from torchq._cli import commands as _commands; from torchq._cli.main import run;"
        "_commands._quantized = lambda *_: (print(file=sys.stderr), print('busy', flush=True),"
        "time.sleep(60)); run()"
    )
    arguments = [Path(torchq.__file__).parents[1], "quantize", "float", "--out", "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, *arguments], **pipes) as process:
        assert process.stdout.readline() == "busy\n"
        process.send_signal(number)
        printed = process.stderr.read()
    assert process.returncode == -number
    if number != signal.SIGKILL:
        assert f"\n{printed}".endswith("\n\ntorchq: interrupted\n")
        assert not any(Path("out").iterdir())
    assert quantize("out", "--calibration", "none", "--test-windows", "0").exists()


@pytest.mark.parametrize(
    ("out", "options", "text", "message"),
    [
        ("out", [], TEXT.encode("cp1252"), "not UTF-8"),
        ("out", [], TEXT.encode("utf-16"), "not UTF-8"),
        ("out", [], b" \n", "has no text"),
        ("out", ["--calibration", "absent.txt"], None, "No such file.*absent.txt"),
        ("out", ["--skip", "haed"], None, "'haed', which matches no"),
        ("out", ["--max-size", "1kB"], None, "is 1,000, but the least possible size is"),
        ("out", ["--max-size", "1MiB", "--calibration", "none"], None, "needs calibration"),
        ("out", ["--device", "abacus"], None, "abacus"),
        ("float", [], None, "already exists"),
        ("deep/out", ["--max-size", "lots"], None, "must be like 88MB"),
        ("out.gguf", ["--format", "torchq"], None, "names a .gguf file, but the format torchq"),
        ("out.gguf", ["--format", "compressed-tensors"], None, "is written as a folder"),
        ("out.safetensors", [], None, "is written as a folder"),
    ],
)
def test_a_failure_is_one_line_and_leaves_nothing(source, out, options, text, message):
    with pytest.raises(SystemExit, match=f"^torchq: .*{message}"):
        quantize(out, *options, text=text)
    assert {path.name for path in Path().iterdir()} <= {"float", "text.txt"}


def test_an_empty_folder_is_filled_in_place_with_files_of_one_mode(source, tmp_path, monkeypatch):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    main(["quantize", "../float", "--out", "."])
    assert Path("model.safetensors").exists()
    assert len({path.stat().st_mode for path in Path().iterdir()}) == 1


def test_a_bad_source_is_one_line(source):
    Path("float/model.safetensors").write_bytes(b"half")
    for name, message in [("float", "header"), ("./flaot", "there is no ./flaot")]:
        with pytest.raises(SystemExit, match=message):
            main(["quantize", name, "--out", "out"])


def test_the_module_runs_as_a_program(tmp_path):
    torchq.save(quantized_mixed("static"), path := tmp_path / "model.safetensors")
    command = [sys.executable, "-m", "torchq", "inspect", path]
    printed = subprocess.check_output(command, text=True, cwd=Path(torchq.__file__).parents[1])
    assert "uint8 per channel, input int8 static" in printed and "9 quantized layers" in printed


def test_a_config_with_more_blocks_than_the_file_is_refused(source):
    config = Path("float/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 2}))
    with pytest.raises(SystemExit, match=r"lacks 12 of its weights, such as 'transformer\.h\.1\."):
        quantize("out", "--calibration", "none")
    assert not Path("out").exists()


def test_what_gguf_cannot_hold_is_said_once(source, capsys, recwarn):
    model = build("llama", vocab_size=600, rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    for part in (model, byte_tokenizer()):
        part.save_pretrained("llama")
    main(["quantize", "llama", "--out", "a.gguf", "--calibration", "none", "--test-windows", "0"])
    said = capsys.readouterr().err + "".join(str(each.message) for each in recwarn)
    assert said.count("no dynamic RoPE") == 1


@pytest.mark.parametrize(("has_head", "kind"), [(False, "BertModel"), (True, "BertForMaskedLM")])
def test_an_embedder_gets_no_head_that_its_files_lack(source, has_head, kind):
    model = build("bert")
    (model if has_head else hf.BertModel(model.config)).save_pretrained("bert")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained("bert")
    Path("bert/modules.json").write_text("[]")
    main(["quantize", "bert", "--out", "out", "--test-windows", "0"])
    assert type(load("out")).__name__ == kind
