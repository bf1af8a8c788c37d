import os
import queue
import threading

import pytest

from streamiforest.events.timestamps import TimestampParser
from streamiforest.sources import InputError, ReadOptions, open_source

# Each style's line, and its expected time, level and message.
STYLES = {
    "python": (
        "2024-03-05 10:20:30,123 - app.db - WARNING - pool is full",
        ("2024-03-05T10:20:30.123", "WARNING", "pool is full"),
    ),
    "python default": ("WARNING:root:pool is full", (None, "WARNING", "root:pool is full")),
    "loguru": (
        "2024-03-05 10:20:30.123 | INFO     | app:run:7 - started",
        ("2024-03-05T10:20:30.123", "INFO", "app:run:7 - started"),
    ),
    "gunicorn": (
        "[2024-03-05 10:20:30 +0100] [17] [INFO] Booting worker",
        ("2024-03-05T10:20:30+0100", "INFO", "Booting worker"),
    ),
    "celery": (
        "[2024-03-05 10:20:30,123: ERROR/MainProcess] Task failed",
        ("2024-03-05T10:20:30.123", "ERROR", "/MainProcess] Task failed"),
    ),
    "logback": (
        "2024-03-05 10:20:30.123 [main] ERROR com.shop.Cart - checkout failed",
        ("2024-03-05T10:20:30.123", "ERROR", "com.shop.Cart - checkout failed"),
    ),
    "logback default": (
        "10:20:30.123 [main] DEBUG Cart - added",
        ("2000-01-01T10:20:30.123000", "DEBUG", "Cart - added"),
    ),
    "spring": (
        "2024-03-05T10:20:30.123Z  INFO 71 --- [main] c.s.App : Started",
        ("2024-03-05T10:20:30.123Z", "INFO", "71 --- [main] c.s.App : Started"),
    ),
    "tomcat": (
        "05-Mar-2024 10:20:30.123 SEVERE [main] deploy failed",
        ("2024-03-05T10:20:30.123", "SEVERE", "[main] deploy failed"),
    ),
    "java.util.logging": (
        "Mar 05, 2024 1:20:30 PM com.shop.Cart add",
        ("2024-03-05T13:20:30", None, "com.shop.Cart add"),
    ),
    "cassandra": (
        "INFO  [main] 2024-03-05 10:20:30,123 Store.java:7 - Flushing",
        ("2024-03-05T10:20:30.123", "INFO", "Store.java:7 - Flushing"),
    ),
    "elasticsearch": (
        "[2024-03-05T10:20:30,123][WARN ][o.e.Node] disk is low",
        ("2024-03-05T10:20:30.123", "WARN", "[o.e.Node] disk is low"),
    ),
    "go": (
        "2024/03/05 10:20:30 listening on :8080, pid 7",
        ("2024-03-05T10:20:30", None, "listening on :8080, pid 7"),
    ),
    "go, with a level's name in the message": (
        "2024/03/05 10:20:30 request ended with ERROR status",
        ("2024-03-05T10:20:30", None, "request ended with ERROR status"),
    ),
    "zap": (
        "2024-03-05T10:20:30.123+0100\tinfo\tmain.go:7\tserver started",
        ("2024-03-05T10:20:30.123+0100", "INFO", "main.go:7\tserver started"),
    ),
    "klog": (
        "E0305 10:20:30.123456       1 sync.go:88] sync failed",
        ("2000-03-05T10:20:30.123456", "ERROR", "sync.go:88] sync failed"),
    ),
    "rust": (
        "[2024-03-05T10:20:30Z \x1b[32mINFO\x1b[0m  shop] started",
        ("2024-03-05T10:20:30Z", "INFO", "shop] started"),
    ),
    "ruby": (
        "W, [2024-03-05T10:20:30.123456 #71]  WARN -- : slow query",
        ("2024-03-05T10:20:30.123456", "WARN", "slow query"),
    ),
    "monolog": (
        "[2024-03-05 10:20:30] production.ERROR: no such route",
        ("2024-03-05T10:20:30", "ERROR", "no such route"),
    ),
    "docker compose": (
        "web-1  | 2024-03-05 10:20:30 INFO ready",
        ("2024-03-05T10:20:30", "INFO", "ready"),
    ),
    "nginx error": (
        '2024/03/05 10:20:30 [error] 7#7: *1 open() "/a" failed, client: 10.0.0.1',
        ("2024-03-05T10:20:30", "ERROR", '7#7: *1 open() "/a" failed, client: 10.0.0.1'),
    ),
    "apache error": (
        "[Tue Mar 05 10:20:30.123456 2024] [core:error] [pid 7] no such file",
        ("2024-03-05T10:20:30.123456", "ERROR", "[pid 7] no such file"),
    ),
    "postgresql": (
        "2024-03-05 10:20:30.123 CET [71] LOG:  checkpoint starting: time",
        ("2024-03-05T10:20:30.123+01:00", "LOG", "checkpoint starting: time"),
    ),
    "postgresql in an unknown zone": (
        "2024-03-05 10:20:30 XYZT [71] ann@shop ERROR:  deadlock detected",
        ("2024-03-05T10:20:30", "ERROR", "deadlock detected"),
    ),
    "mysql": (
        "2024-03-05T10:20:30.123456Z 0 [Warning] [MY-010068] certificate is self signed",
        ("2024-03-05T10:20:30.123456Z", "WARNING", "[MY-010068] certificate is self signed"),
    ),
    "redis": (
        "1:M 05 Mar 2024 10:20:30.123 * Ready to accept connections",
        ("2024-03-05T10:20:30.123", None, "* Ready to accept connections"),
    ),
    "ctime": (
        "Tue Mar  5 10:20:30 2024 tunnel is up",
        ("2024-03-05T10:20:30", None, "tunnel is up"),
    ),
    "syslog with no host": (
        "<190>Mar  5 10:20:30 %ASA-6-302013: Built 1 connection",
        ("2000-03-05T10:20:30", "INFO", "Built 1 connection"),
    ),
    "day first": (
        "25/03/2024 10:20:30 INFO ready",
        ("25/03/2024 10:20:30", "INFO", "ready"),
    ),
    "hdfs": (
        "240305 102030 148 INFO dfs.Node: block received",
        ("2024-03-05T10:20:30", "INFO", "dfs.Node: block received"),
    ),
    "spark": (
        "24/03/05 10:20:30 INFO executor.Executor: Running task 1",
        ("2024-03-05T10:20:30", "INFO", "executor.Executor: Running task 1"),
    ),
    "zookeeper": (
        "2024-03-05 10:20:30,123 - WARN  [Peer@7] - Interrupted",
        ("2024-03-05T10:20:30.123", "WARN", "[Peer@7] - Interrupted"),
    ),
    "openstack": (
        "api.log.2024-03-05_13:53:08 2024-03-05 10:20:30.123 257 INFO nova.api [req-1] done",
        ("2024-03-05T10:20:30.123", "INFO", "nova.api [req-1] done"),
    ),
    "blue gene": (
        "- 1709634030 2024.03.05 R1-M0 2024-03-05-02.20.30.1 R1-M0 RAS KERNEL FATAL bus error",
        ("2024-03-05T10:20:30+00:00", "FATAL", "bus error"),
    ),
    "hpc": (
        "1346 node-2 unix.hw state_change 1709634030 1 Component is down",
        ("2024-03-05T10:20:30+00:00", None, "1 Component is down"),
    ),
    "windows": (
        "2024-03-05 10:20:30, Info                  CBS    Loaded the stack",
        ("2024-03-05T10:20:30", "INFO", "CBS    Loaded the stack"),
    ),
    "android": (
        "03-05 10:20:30.123  1702  2395 D WindowManager: relayout",
        ("2000-03-05T10:20:30.123", "DEBUG", "WindowManager: relayout"),
    ),
    "proxifier": (
        "[03.05 10:20:30] chrome.exe - example.org:443 open through proxy",
        ("2000-03-05T10:20:30", None, "chrome.exe - example.org:443 open through proxy"),
    ),
    "syslog": (
        "Mar  5 10:20:30 alpha sshd[71]: Accepted key for ann, port 22",
        ("2000-03-05T10:20:30", None, "Accepted key for ann, port 22"),
    ),
    "journald": (
        "2024-03-05T10:20:30+0100 alpha systemd[1]: Started cron.",
        ("2024-03-05T10:20:30+0100", None, "Started cron."),
    ),
    "cri": (
        "2024-03-05T10:20:30.123456789Z stderr F W0305 09:20:30.1  1 a.go:8] slow",
        ("2024-03-05T10:20:30.123456789Z", "WARNING", "a.go:8] slow"),
    ),
    "dmesg": (
        "[   12.345678] usb 1-1: new device found",
        (None, None, "[   12.345678] usb 1-1: new device found"),
    ),
    "no header": ("cache was warmed up", (None, None, "cache was warmed up")),
}


@pytest.mark.parametrize("line_count", [1, 60])
@pytest.mark.parametrize("style", STYLES)
def test_text_logs_are_recognized(read, style, line_count):
    line, expected = STYLES[style]
    result = read(f"{line}\n" * line_count)
    fields = [(e.get("time"), e.get("level"), e.get("message")) for e in result.events]
    assert (fields, result.rejections) == ([expected] * line_count, [])
    assert result.time_field == ("time" if expected[0] else None)
    assert expected[0] is None or TimestampParser().parse_seconds(expected[0]) > 9e8


def test_pipe_delimited_log_with_no_level(read):
    messages = ["step 3", "flush the cache", "a b c d", "screen on for 5 s"]
    result = read("".join(f"20240305-9:2:3:45|Step|300|{message}\n" for message in messages))
    assert result.events[0] == {"time": "2024-03-05T09:02:03.045", "message": "Step|300|step 3"}


def test_other_tokens_of_the_header_are_kept(read):
    assert read(STYLES["python"][0]).events[0]["context"] == "app.db"
    assert read(STYLES["hdfs"][0]).events[0]["pid"] == "148"


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (
            ["Dec 31 23:59:59", "Jan  1 00:00:01", "Dec 31 23:59:58"],
            ["2000-12", "2001-01", "2000-12"],
        ),
        (["23:59:59", "00:00:01", "23:59:58"], ["2000-01-01", "2000-01-02", "2000-01-01"]),
    ],
)
def test_a_missing_year_or_date_advances(read, times, expected):
    events = read("".join(f"{time} INFO ready\n" for time in times)).events
    assert [event["time"][: len(expected[0])] for event in events] == expected


ACCESS_LINE = (
    '10.0.0.1 - ann [05/Mar/2024:10:20:30 +0100] "GET /a?b=1,2 HTTP/1.1" 404 512 "-" "curl; 8, 1"'
)
ACCESS_EVENT = {
    **{"time": "2024-03-05T10:20:30+0100", "client": "10.0.0.1", "user": "ann", "method": "GET"},
    **{"path": "/a", "query": "b=1,2", "protocol": "HTTP/1.1", "status": 404, "bytes": 512},
    **{"referrer": "-", "user_agent": "curl; 8, 1"},
}


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        (ACCESS_LINE, {}),
        (ACCESS_LINE[:-1], {}),
        (ACCESS_LINE.split(' "-"')[0], {"referrer": None, "user_agent": None}),
        (ACCESS_LINE.replace("512", "-").replace("ann", "-"), {"bytes": 0, "user": None}),
        (ACCESS_LINE.replace("10.0.0.1", "2001:db8::1"), {"client": "2001:db8::1"}),
        (ACCESS_LINE.replace("curl; 8, 1", r"a \"b\""), {"user_agent": r"a \"b\""}),
        ("shop.example:443 " + ACCESS_LINE, {"host": "shop.example:443"}),
        (ACCESS_LINE + ' "-" 0.042 rt=0.5', {"extra_1": None, "extra_2": 0.042, "rt": 0.5}),
        (
            ACCESS_LINE.replace("GET /a?b=1,2 HTTP/1.1", r"\x16\x03"),
            {"method": None, "path": r"\x16\x03", "query": None, "protocol": None},
        ),
    ],
)
def test_access_log(read, line, changes):
    result = read(f"{line}\n" * 3)
    assert (result.events, result.time_field) == ([ACCESS_EVENT | changes] * 3, "time")


def test_access_log_with_error_lines_and_a_truncated_line(read):
    result = read("\n".join([ACCESS_LINE, STYLES["nginx error"][0], "10.0.0", *[ACCESS_LINE] * 2]))
    assert [event.get("level") for event in result.events] == [None, "ERROR", None, None]
    assert result.rejections == [(3, "not a line of an access log", "10.0.0")]


def test_w3c_log(read):
    result = read(
        "#Software: Internet Information Services\n#Fields: date time cs-uri-stem sc-status\n"
        "2024-03-05 10:20:30 /a 200\n#Fields: date time sc-status\n2024-03-05 10:20:31 500\n"
    )
    assert result.events == [
        {"time": "2024-03-05T10:20:30Z", "cs-uri-stem": "/a", "sc-status": 200},
        {"time": "2024-03-05T10:20:31Z", "sc-status": 500},
    ]


def test_logfmt(read):
    line = (
        r'ts=2024-03-05T10:20:30Z msg="a, \"b\"" took=4ms n=-3 x=0.5 id=007 h=12e34 ok=true e= up'
    )
    result = read(f"{line}\n" * 3)
    assert result.time_field == "ts"
    assert result.events[2] == {
        **{"ts": "2024-03-05T10:20:30Z", "msg": 'a, "b"', "took": "4ms", "n": -3, "x": 0.5},
        **{"id": "007", "h": "12e34", "ok": True, "e": None, "context": "up"},
    }


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "<34>Mar  5 10:20:30 alpha su(pam)[7]: failed",
            {"time": "2000-03-05T10:20:30", "host": "alpha", "program": "su(pam)", "pid": "7"}
            | {"facility": "auth", "level": "CRIT", "message": "failed"},
        ),
        (
            '<165>1 2024-03-05T10:20:30.003Z alpha app - ID4 [a@1 n="3" s="x\\]"][b c="d"] hello',
            {"time": "2024-03-05T10:20:30.003Z", "host": "alpha", "program": "app"}
            | {"message_id": "ID4", "data": {"a@1": {"n": 3, "s": "x]"}, "b": {"c": "d"}}}
            | {"facility": "local4", "level": "NOTICE", "message": "hello"},
        ),
        ("<14>1 - - - - - -", {"facility": "user", "level": "INFO", "message": ""}),
    ],
)
def test_syslog_fields(read, line, expected):
    assert read(f"{line}\n" * 3).events == [expected] * 3


def test_journal_markers_are_skipped(read):
    lines = ["-- Logs begin at Tue 2024-03-05 10:00:00 UTC. --", *[STYLES["syslog"][0]] * 3]
    result = read("\n".join([*lines, "-- Reboot --"]))
    assert (result.positions, result.rejections) == ([2, 3, 4], [])
    assert "stack_trace" not in result.events[-1]


def test_container_log_is_unwrapped(read):
    lines = ['F {"n": 1}', 'P {"n"', "F : 2}", "F n=3 ok=true", "F \tat A.b(A.java:1)", "P cut"]
    result = read("".join(f"2024-03-05T10:20:30Z stdout {line}\n" for line in lines))
    wrapper = {"time": "2024-03-05T10:20:30Z", "stream": "stdout"}
    assert result.events == [
        wrapper | {"n": 1},
        wrapper | {"n": 2},
        wrapper | {"n": 3, "ok": True, "stack_trace": "\tat A.b(A.java:1)"},
        wrapper | {"message": "cut"},
    ]


STACK_TRACES = {
    "java": "java.io.IOException: closed, at 2024-03-05 10:20:30\n"
    + "\tat com.shop.Cart.add(Cart.java:7)\n" * 400
    + "Caused by: com.shop.Timeout: 2024-03-05 10:20:29 passed\n\t... 3 more",
    "python": 'Traceback (most recent call last):\n  File "a.py", line 3, in run\n'
    "    ERROR = f(1)\nValueError: no, thanks",
    "go": "goroutine 1 [running]:\nmain.run(0x1)\n\t/src/main.go:7 +0x1d",
    "node": "Error: boom\n    at run (/app/a.js:3:9)",
}


@pytest.mark.parametrize("language", STACK_TRACES)
@pytest.mark.parametrize(
    "line", [STYLES[name][0] for name in ("python", "syslog", "no header")] + ["a=1 b=2"]
)
def test_a_stack_trace_belongs_to_the_line_before_it(read, line, language):
    trace = STACK_TRACES[language]
    result = read(f"{line}\n{line}\n{trace}\n{line}\n{trace}\n")
    assert [event.get("stack_trace") for event in result.events] == [None, trace, trace]
    assert (result.positions, result.rejections) == ([1, 2, 4 + trace.count("\n")], [])


@pytest.mark.usefixtures("tiny_chunks")
def test_a_stack_trace_may_span_chunks(read):
    text = f"{STYLES['python'][0]}\n{STACK_TRACES['python']}\n" * 3
    assert [event["stack_trace"] for event in read(text).events] == [STACK_TRACES["python"]] * 3


def test_a_banner_does_not_hide_the_format(read):
    result = read("Starting, please wait\n" + f"{STYLES['python'][0]}\n" * 9)
    assert result.events[0] == {"message": "Starting, please wait"}
    assert [event["level"] for event in result.events[1:]] == ["WARNING"] * 9


@pytest.mark.slow
def test_the_last_line_of_an_idle_pipe_is_not_held(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    events = queue.Queue()

    def read_pipe():
        with open_source(str(path), ReadOptions()) as source:
            for batch in source.batches:
                for event in batch.events:
                    events.put(event)

    reader = threading.Thread(target=read_pipe, daemon=True)
    reader.start()
    with path.open("w", buffering=1) as pipe:
        for message in ("first", "second"):
            pipe.write(f"2024-03-05 10:20:30 INFO {message}\n")
            assert events.get(timeout=60)["message"] == message
    reader.join(60)


@pytest.mark.parametrize(
    ("header", "row", "column_count"),
    [
        ("time,level,message\n", "2024-03-05 10:20:30,INFO,user logged in", 3),
        ("time\tlevel\tmessage\n", "2024-03-05 10:20:30\tINFO\tuser logged in", 3),
        ("time | level | message\n", "2024-03-05 10:20:30 | INFO | user logged in", 3),
        ("level;text\n", "ERROR;disk is full", 2),
        ("line,n\n", "2024-03-05 10:20:30 INFO user logged in,5", 2),
        ("id,line\n", f"1,{ACCESS_LINE.replace(',', '')}", 2),
        ("time,address\n", "2024-03-05 10:20:30,123 Main Street", 2),
        ("pairs,n\n", "a=1 b=2,5", 2),
        ("time host load\n", "2024-03-05T10:20:30 alpha 0.5", 3),
        ("2024-03-05 10:20:30 Export of sales\nitem,n\n", "green tea in bags,5", 2),
        ("comment\n", "the parcel came late", 1),
        ("", "2024-03-05 10:20:30,INFO,user logged in", 3),
        ("", "2024-03-05 10:20:30,123,alpha", 3),
        ("", "2024-03-05 10:20:30, 1.5, New York", 3),
        ("", "2024-03-05 10:20:30\t1.5\tNew York", 3),
        ("", "1709634030 1.5 2.5", 3),
        ("", "7,the parcel came late", 2),
    ],
)
@pytest.mark.parametrize("row_count", [2, 60])
def test_a_table_is_not_taken_for_a_log(read, header, row, column_count, row_count):
    result = read(header + f"{row}\n" * row_count)
    assert (len(result.columns or ()), len(result.events)) == (column_count, row_count)


def test_input_format_overrides_detection(read):
    assert read("a,b\n1,2\n", input_format="log").events == [{"message": "a,b"}, {"message": "1,2"}]
    assert read(f"{STYLES['go'][0]}\n" * 3, input_format="csv").columns is not None


@pytest.mark.parametrize("opening", ["(?P<", "(?<"])
def test_line_pattern(read, opening):
    pattern = r"(?P<ts>\d+) took (?P<ms>\S+) for (?P<user>\w+)(?: in (?P<zone>\w+))?"
    result = read(
        "> 17 took 4.5 for 007 in 3\n  at A.b()\nother\n\n> 18 took - for 12\n",
        line_pattern=pattern.replace("(?P<", opening),
        text_columns={"user"},
    )
    assert result.events == [
        {"ts": "17", "ms": 4.5, "user": "007", "zone": 3, "stack_trace": "  at A.b()"},
        {"ts": "18", "ms": None, "user": "12", "zone": None},
    ]
    assert (result.rejected, result.time_field) == ([3], "ts")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "is not valid"), (r"(\d+)", "no named group"), ("(?P<a>x)", "matches none")],
)
def test_an_unusable_line_pattern_is_an_error(read, pattern, cause):
    with pytest.raises(InputError, match=f"`line_pattern`.*{cause}"):
        read("1 2\n3 4\n", line_pattern=pattern)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_log_may_start_inside_a_stack_trace(read, request, is_chunked):
    if is_chunked:
        request.getfixturevalue("tiny_chunks")
    result = read("\tat A.b(A.java:1)\n" * 60 + f"{STYLES['logback'][0]}\n" * 2)
    assert [event.get("level") for event in result.events] == [None, "ERROR", "ERROR"]


ACCESS_LINE = '10.0.0.1 - - [05/Mar/2024:10:20:30 +0000] "GET /a?q=1 HTTP/1.1" 503 27 "-" "curl"'
REQUEST_FIELDS = {"method": "GET", "path": "/a", "status": 503}


@pytest.mark.parametrize(
    ("line", "expected_fields"),
    [
        ('[05/Mar/2024 10:20:30] "GET /a?q=1 HTTP/1.1" 503 27', REQUEST_FIELDS | {"bytes": 27}),
        ('INFO:     10.0.0.1:731 - "GET /a HTTP/1.1" 503 Service Unavailable', REQUEST_FIELDS),
        ('[2024-03-05T10:20:30.123Z] "GET /a HTTP/1.1" 503 UF 0 91 2 - "-"', REQUEST_FIELDS),
        (
            '10.0.0.1 - - [2024-03-05T10:20:30+01:00] "GET /a HTTP/1.1" 503 27 "-" "curl"',
            REQUEST_FIELDS | {"time": "2024-03-05T10:20:30+01:00", "client": "10.0.0.1"},
        ),
        (f"Mar  5 10:20:30 web nginx: {ACCESS_LINE}", REQUEST_FIELDS | {"user_agent": "curl"}),
        (f"web-1  | {ACCESS_LINE}", REQUEST_FIELDS | {"container": "web-1"}),
        ('api-1  | {"ms":41,"route":"/a"}', {"container": "api-1", "ms": 41, "route": "/a"}),
        ("2024-03-05T10:20:30.1Z level=error msg=failed ms=41", {"level": "error", "ms": 41}),
        (
            "2024-03-05T10:20:30+00:00 heroku[router]: at=error service=41ms status=503",
            {"at": "error", "service": "41ms", "status": 503},
        ),
        (
            f"{ACCESS_LINE} 10.0.0.2:80, 10.0.0.3:80 502, 503 0.25",
            {"extra_2": "502, 503", "extra_3": 0.25},
        ),
        ("2024-03-05 10:20:30 CEST INFO started", {"time": "2024-03-05T10:20:30+02:00"}),
        ("2024-03-05 10:20:30 POST /a failed", {"message": "POST /a failed"}),
    ],
)
def test_values_that_a_template_would_mask_are_fields(read, line, expected_fields):
    events = read(f"{line}\n" * 5).events
    assert [{name: e.get(name) for name in expected_fields} for e in events] == [
        expected_fields
    ] * 5


def test_compose_log_has_stack_traces(read):
    result = read(
        "api-1  | 2024-03-05 10:20:30 ERROR request failed\n"
        "api-1  | \tat com.shop.Cart.add(Cart.java:7)\n"
        "db-1   | 2024-03-05 10:20:31 INFO checkpoint complete\n"
    )
    assert [(event["container"], event.get("stack_trace")) for event in result.events] == [
        ("api-1", "\tat com.shop.Cart.add(Cart.java:7)"),
        ("db-1", None),
    ]
    assert result.time_field == "time"


def test_table_with_pipes_is_not_a_compose_log(read):
    assert read("web-1 | 41 | 0.5\nweb-2 | 42 | 0.7\n").events[1]["column_2"] == 42


def test_time_field_is_found_if_the_first_line_lacks_it(read):
    lines = "msg=starting version=2\n" + "ts=2024-03-05T10:20:30Z msg=done ms=41\n" * 5
    assert read(lines).time_field == "ts"


@pytest.mark.parametrize(
    "line",
    [
        "servers.web.load {} 1709634030",
        "2024-03-05T10:20:30 web {} 0.25",
        "2 {} eni-a1 10.0.0.1 10.0.0.2 443 22 6 20 902 1709634030 1709634090 ACCEPT OK",
    ],
)
def test_numbers_between_spaces_are_a_table_and_not_a_message(read, line):
    events = read("".join(line.format(n) + "\n" for n in range(40, 60))).events
    column = f"column_{line.split().index('{}') + 1}"
    assert [event[column] for event in events] == list(range(40, 60))
