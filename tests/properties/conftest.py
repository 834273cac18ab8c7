"""Reports how many random examples passed."""


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if total := sum(dict(report.user_properties).get("examples", 0) for report in reports):
        terminalreporter.write_line(f"{total} random examples passed")
