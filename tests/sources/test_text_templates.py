import pytest

from streamiforest.events.limits import TEXT_LENGTH
from streamiforest.events.text_templates import extract_template


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Served block blk_-77247 to /10.251.203.80", "Served block <*> to <*>"),
        ("delete  blk_1 blk_22 blk_333", "delete <*>"),
        ("connect to 10.0.0.1:5432 failed, retry 3", "connect to <*> failed, retry <*>"),
        ("chdir(/home/ann/run) failed: I/O error", "chdir(<*>) failed: I/O error"),
        ("cannot open ./settings or notes.txt", "cannot open <*> or <*>"),
        (r"cannot open \Windows\servicing", "cannot open <*>"),
        ("GET https://example.org/a?b=c timed out", "GET <*> timed out"),
        ("mail to ann@example.org via smtp.example.org", "mail to <*> via <*>"),
        ("Invalid user admin from 10.0.0.1", "Invalid user <*> from <*>"),
        (
            "Failed password for root from ::1 port 22",
            "Failed password for <*> from ::<*> port <*>",
        ),
        ("login tty=ssh ruser= rhost=alpha", "login tty=<*> ruser= rhost=<*>"),
        ("table \"orders\" can't use 'idx'", "table <*> can't use <*>"),
        ('failed: "connection refused"', 'failed: "connection refused"'),
        ("link FF:F2:9F:AB:EB:CD up since Fri Jul  1 08:16:53", "link <*> up since <*>"),
        ("register ffffffff is set.........1", "register <*> is set <*>"),
        ("java.lang.IllegalStateException: closed", "java.lang.IllegalStateException: closed"),
        ("\n request 7 failed\n  at Main.run(Main.java:3)", "request <*> failed"),
        ("Größe 12 überschritten", "Größe <*> überschritten"),
        ("", ""),
    ],
)
def test_variable_tokens_are_masked(message, expected):
    assert extract_template(message) == expected


@pytest.mark.parametrize("fragment", ["word ", "a", "a/", '"', "x.", "\ud800"])
def test_template_length_is_bounded(fragment):
    assert 0 < len(extract_template(fragment * 1_000_000)) <= TEXT_LENGTH


def test_a_long_list_of_ids_has_one_template():
    messages = ["delete " + f"block_{'1' * length} " * 500 for length in range(1, 12)]
    assert set(map(extract_template, messages)) == {"delete <*>"}
