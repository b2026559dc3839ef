from opscope.hooks.frameworks.training import Holder, Norms
from opscope.hooks.watching.history import COLUMNS, History

HOLDERS = Holder("Net", "a"), Holder("Net", "a"), Holder("Net", "b")


def test_a_long_run_takes_no_more_columns_and_keeps_its_spike():
    history = History()
    for step in range(1100):
        size = 100.0 if step == 701 else 1.0
        history.add(step, -size, size, Norms(HOLDERS, [3 * size, 4 * size, -1], None))
    form = history.form()
    assert COLUMNS // 2 < len(form["steps"]) <= COLUMNS and form["steps"][:2] == [0, 8]
    assert form["modules"]["a"]["gradient"] == [500 if step == 696 else 5 for step in form["steps"]]
    assert set(form["loss"]) == {-1}
    assert set(form["modules"]["b"]["gradient"]) == set(form["modules"]["a"]["weight"]) == {None}
