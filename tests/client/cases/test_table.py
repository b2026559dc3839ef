"""Tables as people write and save them."""

import csv
import io
import math
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opscope.client.cases.literals import parse_literal
from opscope.client.cases.selection import chosen
from opscope.client.cases.table import read_table
from opscope.worker.cases.case import Case, TensorSpec

pytestmark = pytest.mark.numpy1

HEADER = ["testcase_name", "api_name", "tensor_view_shapes", "tensor_dtypes", "attributes", "remark"]
ROWS = [
    ["add", "torch.add", "((2,3),(3,))", "('fp16',)", "{'alpha':2,'other':None}", "基础; a, b"],
    ["abs", "torch.abs", "((4,),)", "('int8',)", "", ""],
]
CASES = [
    Case(
        "add",
        "torch.add",
        [TensorSpec((2, 3), "float16", (3, 1), 0, 6), TensorSpec((3,), "float16", (1,), 0, 3)],
        {"alpha": 2, "other": None},
    ),
    Case("abs", "torch.abs", [TensorSpec((4,), "int8", (1,), 0, 4)]),
]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = as_csv([HEADER, *ROWS])


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def read(tmp_path, warnings):
    def read(content, sheet=None):
        path = tmp_path / "cases"
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, sheet, warnings.append)

    return read


@pytest.fixture
def row(read):
    def row(**cells):
        usual = {"api_name": "torch.add", "tensor_view_shapes": "((2,3),(2,3))", "tensor_dtypes": "fp32"}
        return read(as_csv([list(usual | cells), (usual | cells).values()]))[0]

    return row


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for cells in rows:
            sheet.append(cells)
    return book


SAVED = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Excel's Unicode text": as_csv([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "semicolons": as_csv([HEADER, *ROWS], delimiter=";"),
    "Excel's separator line": "sep=;\n" + as_csv([HEADER, *ROWS], delimiter=";"),
    "tabs": as_csv([HEADER, *ROWS], delimiter="\t"),
    "all quoted": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "short rows": CLEAN.replace("\"('int8',)\",,", "\"('int8',)\""),
    "blank rows": as_csv([[], HEADER, [""] * 6, ROWS[0], ["  "], ROWS[1], [], []]),
    "header case and spaces": as_csv([[f" {name.replace('_', ' ').title()} " for name in HEADER], *ROWS]),
    "title with a stray quote": 'Cases for the 19" rack, by api_name and dtype\n\n' + CLEAN,
    "spaces after commas": CLEAN.replace(',"', ', "').replace(",torch", ", torch"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "comments": as_csv([HEADER, ["# old", "torch.sub"], ROWS[0], ["#unary"], ROWS[1]]),
    "header repeated": as_csv([HEADER, ROWS[0], HEADER, ROWS[1]]),
    "autocorrected quotes": CLEAN.replace("'fp16'", "\u2018fp16\u2019"),
    "full-width punctuation": CLEAN.replace("((4,),)", "\uff08\uff084\uff0c\uff09\uff0c\uff09"),
    "line break in a cell": CLEAN.replace("(2,3),", "(2,3),\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_as_the_clean_one_does(read, warnings, form):
    rows = read(SAVED[form])
    assert [row.case for row in rows] == CASES
    assert [list(row.carried.values()) for row in rows] == [["基础; a, b"], [""]]
    assert warnings == []


def test_a_workbook_reads_as_the_csv_does_from_its_first_sheet_with_cases(read, warnings):
    indented = [[None, *cells] for cells in [["Title"], [], HEADER, *ROWS]]
    book = workbook(Notes=[["Read me"]], Cases=indented, More=[HEADER, ROWS[1]])
    rows = read(book)
    assert [(row.number, row.case) for row in rows] == [(4, CASES[0]), (5, CASES[1])]
    assert warnings == ["only the sheet 'Cases' is read. For 'More', give --sheet"]
    assert [row.case for row in read(book, "More")] == CASES[1:]
    with pytest.raises(ValueError, match="no sheet 'Most', only 'Notes', 'Cases', 'More'"):
        read(book, "Most")


def test_a_workbooks_numbers_booleans_and_merged_cells_are_read_as_shown(read):
    header = [*HEADER[:4], "absolute_precision", "output_tensor_indexes", "is_enabled"]
    rows = [[1.0, "torch.abs", "((4,),(4,))", "fp32", 1e-8, 1.0, True], [2, None, "((4,),)", "fp32"]]
    book = workbook(Cases=[header, *rows, [3, "torch.abs", "((4,),)", "fp32", None, None, False]])
    book["Cases"].merge_cells("B2:B3")
    first, second, third = read(book)
    assert (first.name, first.case.atols, first.case.outs) == ("1", (1e-8,), (1,))
    assert second.case.function == "torch.abs"
    assert (third.case, third.problem) == (None, "")


def test_a_formula_that_was_never_calculated_is_not_taken_for_an_empty_cell(read):
    (row,) = read(workbook(Cases=[HEADER, [*ROWS[0][:4], "=F1"]]))
    assert row.problem.startswith("column attributes: `=F1`")


def archive():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as zipped:
        zipped.writestr("cases.csv", CLEAN)
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row has a column named api_name"),
        (as_csv([HEADER]), "a header and no cases"),
        (as_csv([HEADER[:3], ROWS[0][:3]]), "lacks the column tensor_dtypes"),
        (as_csv([[*HEADER, "Attributes"], *ROWS]), "attributes appears twice"),
        (CLEAN + as_csv([HEADER[::-1]]), "row 4 is a second header"),
        (CLEAN.encode("gbk"), "row 2 is not UTF-8"),
        (CLEAN.replace('a, b"', "a, b"), "row 2 has an unclosed quote"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "old .xls"),
        (archive(), "cannot be read as an .xlsx workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "file",
)
def test_a_fault_of_the_whole_file_is_named(read, content, message):
    with pytest.raises(ValueError, match=f"cases: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("heading", "meant"),
    [("atributes", "attributes"), ("enabled", "is_enabled"), ("input_data_range", "input_data_ranges")],
)
def test_a_near_miss_of_a_column_gets_a_warning(row, warnings, heading, meant):
    assert row(**{heading: "x"}).carried == {heading: "x"}
    assert warnings == [f"the column `{heading}` is only carried to the results. Did you mean {meant}?"]


def test_the_other_columns_of_the_format_are_carried_in_silence(row, warnings):
    others = dict.fromkeys(["tensor_formats", "priority", "soc_series", "network_name", "device_ids"], "1")
    assert row(**others).carried == others
    assert warnings == []


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("api_name", "", "empty"),
        ("api_name", "add", "not the dotted name"),
        ("tensor_view_shapes", "", "empty"),
        ("tensor_view_shapes", "((2,3),(2,3)", "goes in double quotes"),
        ("tensor_view_shapes", "((2,-3),)", "whole numbers"),
        ("tensor_view_shapes", "((2*3,),)", "never evaluated"),
        ("tensor_view_shapes", "(" * 5000, "not a Python literal"),
        ("tensor_dtypes", "", "no dtype"),
        ("tensor_dtypes", "('flaot32',)", "`flaot32` is not a dtype"),
        ("tensor_dtypes", "('fp32','fp32','fp32')", "3 entries"),
        ("tensor_view_strides", "((1,),(1,))", "one stride for each axis"),
        ("tensor_storage_shapes", "((5,),(6,))", "holds 5 elements"),
        ("attributes", "[1]", "not a dict"),
        ("attributes", "{'alpha': open('x','w')}", "never evaluated"),
        ("output_tensor_indexes", "(2,)", "no index"),
        ("input_data_ranges", "((3,1),)", "above its max"),
        ("input_data_ranges", "(('a',1),)", "is not (min, max"),
        ("precision_tolerances", "((0.1,5),)", "from 0 to 1"),
        ("absolute_precision", "-1", "from 0 up"),
        ("is_enabled", "maybe", "neither true nor false"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_cell_names_its_column(row, column, cell, problem):
    bad = row(**{column: cell})
    assert bad.case is None
    assert bad.problem.startswith(f"column {column}: ")
    assert problem in bad.problem


def test_a_bad_row_keeps_its_line_number_and_spares_the_others(read):
    rows = read("Title\n" + CLEAN + "add,torch.abs,((4)),fp32\nx,torch.abs,((4)),fp32,,one, two\n")
    assert [row.case for row in rows] == [*CASES, None, None]
    assert (rows[2].number, rows[2].name) == (5, "add (row 5)")
    assert "row 3 has the same name" in rows[2].problem
    assert "`two` lies past" in rows[3].problem


def test_a_disabled_row_is_not_read(row):
    disabled = row(is_enabled="FALSE", tensor_view_shapes="not yet known (")
    assert (disabled.case, disabled.problem) == (None, "")


def test_made_up_names_do_not_move_when_other_functions_are_added(read):
    rows = [cells[1:] for cells in [HEADER, ROWS[0], ROWS[1], ROWS[0]]]
    assert [row.name for row in read(as_csv(rows))] == ["torch.add-1", "torch.abs-1", "torch.add-2"]


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ("bf16", ["bfloat16"] * 3),
        ("('half',None,'torch.long')", ["float16", "float16", "int64"]),
        ("(('f32','c64'),None,'fp8_e4m3fn')", ["float32", "complex64", "float8_e4m3fn"]),
        ("(s8, u8, None, BOOL)", ["int8", "uint8", "bool"]),
    ],
)
def test_dtypes_spread_over_lists_and_absent_inputs(row, dtypes, expected):
    members, absent, last = row(tensor_view_shapes="(((2,),(3,)),None,())", tensor_dtypes=dtypes).case.inputs
    assert absent is None
    assert [(spec.shape, spec.dtype) for spec in (*members, last)] == [
        *zip([(2,), (3,), ()], expected, strict=True)
    ]


def test_a_tuple_without_its_comma_is_one_entry(row):
    cells = {
        "input_data_ranges": "((0,1))",
        "precision_tolerances": "((0.1,0.2))",
        "absolute_precision": "0,5",
    }
    case = row(tensor_view_shapes="((2,3))", **cells).case
    assert case.inputs == [TensorSpec((2, 3), "float32", (3, 1), 0, 6, 0, 1, (0, 1))]
    assert (case.tolerances, case.atols) == (((0.1, 0.2),), (0.5,))


def test_a_view_without_a_storage_shape_gets_what_it_needs(row):
    first, second = row(tensor_view_strides="((8,2),None)", tensor_view_offsets="(3,0)").case.inputs
    assert (first.strides, first.offset, first.storage) == ((8, 2), 3, 16)
    assert (second.strides, second.offset, second.storage) == ((3, 1), 0, 6)


def test_numbered_attribute_columns_are_merged_in_order(row):
    assert row(attributes1="{'a':2}", attributes="{'a':1,'b':1}").case.attributes == {"a": 2, "b": 1}


def test_literals_include_what_people_type():
    text = "{dim: -1, 'a': [-inf, float('inf'), 1-2j], 'b': (true, null), 'dtype': torch.float16}"
    values = {"dim": -1, "a": [-math.inf, math.inf, 1 - 2j], "b": (True, None), "dtype": "torch.float16"}
    assert parse_literal(text) == values


@given(st.data())
def test_no_cell_can_break_the_reader(tmp_path_factory, data):
    atoms = (
        st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.sampled_from(["fp32", "", 1j, {}])
    )
    literals = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=6)
    cells = {"api_name": "torch.add", "tensor_view_shapes": "((2,),((1,),(2,)))", "tensor_dtypes": "fp32"}
    columns = "tensor_view_shapes tensor_dtypes tensor_view_strides tensor_view_offsets tensor_storage_shapes"
    columns += " input_data_ranges output_tensor_indexes precision_tolerances absolute_precision attributes"
    cells[data.draw(st.sampled_from(columns.split()))] = repr(data.draw(literals))
    path = tmp_path_factory.getbasetemp() / "fuzzed.csv"
    path.write_text(as_csv([cells, cells.values()]))
    (row,) = read_table(path, None, print)
    assert row.case or row.problem.startswith("column ")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("ADD", ["add_f16", "add_f32"]),
        ("*_f16", ["add_f16", "mul_f16"]),
        ("add and not f16", ["add_f32"]),
        ("f32 or mul", ["add_f32", "mul_f16"]),
    ],
)
def test_a_pattern_chooses_by_name(pattern, names):
    assert [name for name in ("add_f16", "add_f32", "mul_f16") if chosen(name, pattern)] == names
