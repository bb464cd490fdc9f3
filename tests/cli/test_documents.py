"""Several files, folders and PDFs, and the chat in a terminal."""

import io
import json
import os
import sys
from pathlib import Path

import pexpect
import pytest
from fpdf import FPDF

import kvpress_like as kv
from kvpress_like.cli.documents import read_documents

from ..tiny import TEXT

WAITING_CHAT = """
import signal, time, kvpress_like.cli as cli

def write(text, first=[]):
    if not first:
        first.append(text)
        print("ANSWERING", flush=True)
        time.sleep(100)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it
cli.answer.write = write
cli.main()
"""


def write_pdf(path, *pages):
    pdf = FPDF()
    pdf.set_font("helvetica")
    for text in pages:
        pdf.add_page()
        pdf.cell(text=text)
    pdf.output(str(path))


def test_a_folder_is_its_documents_under_their_names(tmp_path):
    (tmp_path / "inner/.git").mkdir(parents=True)
    write_pdf(tmp_path / "inner/Report.PDF", "One.", "Two.")
    for name, content in {"a.txt": b"First.\r\n", "inner/.git/HEAD": b"x", "logo.png": b"\x89PNG"}.items():
        (tmp_path / name).write_bytes(content)
    with pytest.warns(UserWarning, match="left out: .*(logo.png is not UTF-8|git is hidden)"):
        documents = read_documents([tmp_path, tmp_path / "a.txt"])
    assert documents.text == "# a.txt\n\nFirst.\n\n# Report.PDF\n\nOne.\n\nTwo.\n\n"


def test_all_else_in_a_folder_is_named_with_its_reason(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("notes/.cache", "notes/shut", "elsewhere"):
        Path(folder).mkdir(parents=True)
    files = {"a.txt": b"Here.", "../elsewhere/a.txt": b"There.", ".env": b"KEY=1", "blank.md": b" \n", "shut.txt": b"x"}
    files |= {"wide.txt": "Hi".encode("utf-16-le"), "old.txt": b"caf\xe9", "plan.docx": b"PK\3\4\x14\0"}
    for name, content in (files | {"a.txt.safetensors": b"", "scan.pgm": b"P2 1 1 9 0"}).items():
        Path("notes", name).write_bytes(content)
    for name, target in {"linked": "../elsewhere", "loop": ".", "up": "..", "gone": "nowhere", "self": "self"}.items():
        Path("notes", name).symlink_to(target)
    os.mkfifo("notes/pipe")

    def guarded(method):  # permissions would not stop root
        def call(path, *args):
            if path.stem == "shut":
                raise PermissionError(f"{path} is not ours")
            return method(path, *args)

        return call

    for name in ("open", "iterdir"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    with pytest.warns(UserWarning, match="left out") as caught:
        assert read_documents([Path("notes")]).text == "# notes/a.txt\n\nHere.\n\n# notes/linked/a.txt\n\nThere.\n\n"
    reasons = dict(str(one.message).removeprefix("left out: notes/").split(" ", 1) for one in caught)
    expected = {
        "hidden": {".cache", ".env"},
        "twice": {"a.txt.safetensors"},
        "blank": {"blank.md"},
        "broken link": {"gone", "self"},
        "link to a folder": {"loop", "up"},
        "save it as": {"old.txt", "plan.docx", "wide.txt"},
        "pipe": {"pipe"},
        "an image": {"scan.pgm"},
        "not ours": {"shut", "shut.txt"},
    }
    assert {words: {name for name in reasons if words in reasons[name]} for words in expected} == expected


class Endless(io.RawIOBase):
    def __init__(self, byte):
        self.byte, self.n_read = byte, 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.n_read += len(buffer)
        assert self.n_read < 2**22
        buffer[:] = self.byte * len(buffer)
        return len(buffer)


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_binary_is_refused_by_its_start(monkeypatch, byte):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Endless(byte))))
    with pytest.raises(ValueError, match="standard input is not UTF-8 text"):
        read_documents([Path("-")])


def test_a_pipe_that_is_named_is_read_whole():
    source, sink = os.pipe()
    os.write(sink, b"From a pipe.")
    os.close(sink)
    assert read_documents([Path(f"/dev/fd/{source}")]).text == "From a pipe."
    os.close(source)


NOTHING = {"scan.pdf": "has no text", "torn.pdf": "not a PDF that", "empty": "holds no text"}
NOTHING |= dict.fromkeys(("export.txt", "export.pdf", "blank.txt"), "is empty or blank")


@pytest.mark.parametrize(("name", "message"), NOTHING.items())
def test_a_document_with_nothing_to_read_is_named(command, name, message):
    write_pdf("scan.pdf", " ")
    Path("torn.pdf").write_bytes(Path("scan.pdf").read_bytes()[:200])
    Path("empty").mkdir()
    Path("export.txt").touch()
    Path("export.pdf").touch()
    Path("blank.txt").write_text("\r\n \u200b\xa0\f\x1a", encoding="utf-8-sig")
    code, _, err = command(f"ask doc.txt {name} --model nowhere --question Who?")
    assert (code, name in err, message in err) == (1, True, True)


def test_saved_contexts_are_joined_extended_and_pressed_again(command, pipe):
    Path("more.txt").write_text("Ines has a dog.")
    for name in ("doc", "more"):
        assert command(f"compress {name}.txt --model MODEL --press keydiff --ratio 0.5 -o {name}.safetensors")[0] == 0
    parts = [pipe.compress(text, kv.KeyDiffPress(0.5)) for text in (TEXT, "Ines has a dog.")]
    out = command("ask doc.safetensors more.safetensors --model MODEL --question Who? --json")[1]
    assert json.loads(out)["answer"] == pipe(pipe.join(parts), "Who?")["answer"]
    out = command("ask doc.safetensors more.txt --model MODEL --question Who? --json")[1]
    assert json.loads(out)["compression"] == pipe.extend(parts[0], "\n\n# more.txt\n\nInes has a dog.\n\n").compression
    assert command("compress doc.safetensors --model MODEL --budget 9 -o small.safetensors")[0] == 0
    small = kv.CompressedContext.load("small.safetensors")
    assert small.kept_positions(1)[0].equal(pipe.compress(parts[0], budget=9).kept_positions(1)[0])
    out = command("ask doc.txt more.txt --model MODEL --question Who? --max-cache-bytes 30kB --json")[1]
    assert json.loads(out)["details"]["peak_cache_bytes"] <= 30_000


def test_bits_are_a_flag_of_each_command(command, monkeypatch):
    code, out, _ = command("compress doc.txt --model MODEL --bits 6,4 -o doc.safetensors")
    assert (code, "as 6-bit keys and 4-bit values" in out) == (0, True)
    assert command("compress doc.safetensors --model MODEL --bits 3 -o small.safetensors")[0] == 0
    for arguments in ("small.safetensors", "doc.txt --press knorm --bits 3"):
        assert json.loads(command(f"ask {arguments} --model MODEL --question Who? --json")[1])["compression"][
            "bits"
        ] == [3, 3]
    monkeypatch.setattr(sys, "stdin", io.StringIO("Who?\n/save c\n"))
    assert command("chat --model MODEL --bits 5 --max-new-tokens 3")[0] == 0
    assert kv.CompressedContext.load("c").bits == (5, 5)
    for start in ("ask doc.txt --question Who?", "compress doc.txt", "chat", "eval", "bench"):
        code, _, err = command(f"{start} --model nowhere --bits 6,9")
        assert (code, "bits must be 2 to 8" in err) == (1, True)


def test_a_chat_is_saved_and_goes_on(command, monkeypatch):
    def chat(arguments, typed):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return command(f"chat {arguments} --model MODEL --max-new-tokens 5")

    code, _, err = chat("doc.txt --system Brief. --max-cache-bytes 60kB", "Who?\n\n/save doc.txt\n/save c\n/exit\nNo\n")
    assert (code, err.count("of at most 60.0 kB"), "doc.txt" in err, Path("doc.txt").read_text()[1:]) == (
        0,
        1,
        True,
        TEXT,
    )
    assert "of at most 60.0 kB" in chat("c", "/what\n//etc?\n/SAVE c\n")[2]
    messages = kv.CompressedContext.load("c").template["messages"]
    assert [one["content"] for one in messages if one["role"] != "assistant"] == ["Brief.", f"{TEXT}\n\nWho?", "/etc?"]


def test_in_a_terminal_lines_are_edited_and_ctrl_c_ends_only_the_answer(model_folder, tmp_path):
    arguments = ["-c", WAITING_CHAT, "chat", "--model", model_folder]
    settings = {"env": os.environ | {"PROMPT_TOOLKIT_NO_CPR": "1", "TERM": "xterm"}, "timeout": 120}
    with pexpect.spawn(sys.executable, arguments, **settings) as terminal:
        terminal.expect(">>>")
        terminal.send("Who?\r")
        terminal.expect("ANSWERING")
        terminal.sendintr()
        terminal.expect("Stopped")
        terminal.expect(">>>")
        terminal.send(f"save {tmp_path / 'c'}\x01/\r")  # Ctrl-A goes to the start of the line
        terminal.expect("Saved to")
        terminal.expect(">>>")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert (terminal.exitstatus, kv.CompressedContext.load(tmp_path / "c").template.get("messages")) == (0, None)
