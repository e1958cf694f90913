"""A CSV file gives the numbers of a clean one, or the cause."""

import pytest

CLEAN = "größe,loss,step\n1.125,2.5,0\n,1e-05,1\nnan,-0.25,1000\n"
ROWS = [
    {"step": 0, "größe": 1.125, "loss": 2.5},
    {"step": 1, "loss": 1e-5},
    {"step": 1000, "größe": "nan", "loss": -0.25},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


def quoted(line):
    return ",".join(f'"{cell}"' for cell in line.split(";"))


FORMS = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("1e-05", "1.00E-05"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": each_line(quoted, GERMAN),
    "Unicode text": GERMAN.replace(";", "\t").encode("utf-16"),
    "empty columns": each_line(lambda line: f",{line},,"),
    "empty rows": ",,\n\n" + CLEAN + ',,\n"","",""\n',
    "spaces": CLEAN.replace(",", " , ").replace("step", "Step"),
    "pandas' index": each_line(lambda line: ("," if "step" in line else "7,") + line),
    "no line end": CLEAN.rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_spreadsheets_file_has_the_same_numbers(form, assert_holds, write_log):
    content = FORMS[form]
    assert_holds(write_log("a", content if isinstance(content, bytes) else content.encode()), ROWS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'step,a\n1,"1,234"\n', ':2: "a" is "1,234", and no number shows whether'),
        (b"step;a\n1;7\n1.000;8\n", ':3: "step" is "1.000", and no number shows whether'),
        (b"step;a\n1;0,5\n1.000;0,5\n", ':3: "step" is "1.000", but line 2 has "0,5"'),
        (b'step,a\n1,"1,234"\n2,0.5\n', "the decimal mark is unclear"),
        (b"step;a\n1;2.302.585\n", "not a plain number"),
        (b"step;a\n1;1.234,5\n", "not a plain number"),
        (b"step,a\n1,12%\n", "not a plain number"),
        (b"step,a\n1,1_0\n", "not a plain number"),
        (b"step,a\n1,#NAME?\n", ':2: "a" is "#NAME?"'),
        (b"step,a,b\n1,2,5,\n", "4 cells, and the header 3"),
        (b"step,a,\n1,2,5\n", "column 3 holds"),
        (b'step,a\n1,"2"5\n', "Check its quotes"),
        (b"step,a\n,2\n", 'no "step"'),
        (b"step,a\n1.5,2\n", "whole number"),
        (b"step,a,a\n1,2,3\n", 'two columns are named "a"'),
        (b"Table 1\nstep,a\n1,2\n", "must begin with its header"),
        (b"step,gr\xf6\xdfe\n1,2\n", "CSV UTF-8"),
        (b"step,a\n", "has no rows"),
    ],
)
def test_what_could_be_another_number_is_refused(content, cause, refusal, write_log):
    said = refusal(write_log("a.csv", content))
    assert "a.csv" in said
    assert cause in said


@pytest.mark.parametrize("tail", ["1.5,2", '1.5,2,"10', "1.5,2,1\0\0"])
def test_a_torn_last_line_is_left_out(tail, assert_holds, write_log):
    said = assert_holds(write_log("a.csv", (CLEAN + tail).encode()), ROWS)
    assert said == "a.csv:5: left out the torn last line.\n"
