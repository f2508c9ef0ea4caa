import httpx
from prefect.settings import temporary_settings

from stepsafe.flows.api_use import rhythm, seconds_after
from stepsafe.flows.page import artifact_key


def refusal(status, **headers):
    request = httpx.Request("GET", "http://127.0.0.1/api")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, headers=headers))


def test_only_too_many_requests_slows_a_run_down():
    assert seconds_after(refusal(503), 16, 4) == seconds_after(httpx.ConnectError(""), 16, 4) == 4
    assert [seconds_after(refusal(429), last, 4) for last in (4, 8, 50)] == [8, 16, 60]
    assert seconds_after(refusal(429, **{"Retry-After": "30"}), 4, 4) == 30


def test_sixteen_runs_and_a_pool_worker_fit_the_free_plan_of_cloud():
    with temporary_settings({"cloud.api_url": "http://127.0.0.1/api", "api.url": "http://127.0.0.1/api/accounts/1"}):
        every = rhythm()
    # A heartbeat reads the run and writes a label. A report is followed by the run's new name.
    a_run = 2 / every.heartbeat + 1 / every.progress + 1 / every.log_line + 2 / every.report
    assert 60 * (16 * a_run + 1 / every.poll + 1 / every.look) < 250
    with temporary_settings({"api.url": "http://127.0.0.1/api"}):
        assert rhythm().heartbeat < every.heartbeat


def test_each_job_has_artifact_keys_of_its_own():
    keys = [artifact_key(name, "report") for name in ("猫", "犬", "cat 猫", "cat", "_")]
    assert len(set(keys)) == 5
    assert all(key.replace("-", "").isalnum() and key.isascii() for key in keys)
    assert artifact_key("My_Job", "report") == "my-job-report"
