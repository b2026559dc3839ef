from opscope.client.sweep.matrix import Matrix
from opscope.client.sweep.page import page
from opscope.client.sweep.support import Support


def test_the_terminal_leaves_out_only_ops_that_pass_and_ends_with_new_failures():
    results = [Support(f"op{number}", "float32", "pass", 2, fingerprint="x") for number in range(100)]
    results += [
        Support("tanh", "bfloat16", "wrong", message="off", fingerprint="x"),
        Support("tanh", "float32", "crash", known=True, fingerprint="x"),
        Support("rand", "float32", "unchecked", fingerprint="x"),
    ]
    lines = [" ".join(line.plain.split()) for line in Matrix(results, complete=False).lines(1)]
    assert lines == [
        "op float32 bfloat16",
        "tanh crash wrong",
        "rand unchecked -",
        "Not listed, since they pass in every dtype: 100 ops",
        "CRASH tanh float32 (known)",
        "WRONG tanh bfloat16",
        "off",
        "(wrong: further from the true result than rounding explains)",
        "--explain reruns a wrong call, to find what mends it and its smallest form",
        "Stopped early: 100 pass, 1 wrong, 1 crash, 1 unchecked (1 known) so far; "
        "200 cases in 1.0 s on 0 devices",
    ]


def test_text_stays_text_in_the_page():
    text = '"><script>alert(1)</script>'
    results = [Support(text, text, status, message=text, case=text) for status in ("unsupported", "wrong")]
    html = page(Matrix(results, complete=True), {text: text})
    assert text not in html and "&lt;script" in html
