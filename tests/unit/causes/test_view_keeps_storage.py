import pytest
from cause_evidence import SIDES, Run, code, found, names, site


def views(run, size):
    stored = site("kept.append(hidden[:, 0])")
    return run.part(size + 10, holder="kept", is_users=True, unviewed_bytes=size, site=stored, shape=[16, 256])


@pytest.mark.parametrize(("size", "is_found"), SIDES)
def test_what_no_view_shows(size, is_found):
    report = (run := Run()).dies_with(views(run, size)).explain()
    assert found(report)[:-1] == [("view-keeps-storage", size, "kept")] * is_found


def test_it_replaces_the_leak_of_the_same_list_and_keeps_the_data():
    report = (run := Run().grow(6000)).dies_with(views(run, 5990)).explain()
    assert (names(report), code(report.findings[0])) == (["view-keeps-storage"], "kept.append(hidden[:, 0].clone())")
