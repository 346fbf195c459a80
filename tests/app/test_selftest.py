import re

OPS_ONLY = ["--matrix", "none"]


def test_it_runs_the_op_suite(quire):
    report = quire.output("selftest", "--device", "cpu", *OPS_ONLY, "--filter", "Scatter")
    assert re.search(r"op suite: [1-9]\d* passed, 0 failed, 0 skipped", report)
    assert "PASSED: CPU" in report


def test_a_run_that_checks_nothing_fails(quire):
    for flags in (["--filter", "no such case"], ["--no-ops"]):
        result = quire.run("selftest", "--kernel-tier", "cpu", *OPS_ONLY, *flags)
        assert result.returncode == 1 and "FAILED" in result.stdout


def test_a_missing_gpu_is_no_pass(quire):
    assert "needs a GPU" in quire.refusal("selftest", "--kernel-tier", "sm80", CUDA_VISIBLE_DEVICES="")
    assert "CUDA" in quire.refusal("selftest", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
