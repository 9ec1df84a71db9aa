from refold import Runtime, tool
from tests.api.cli.driver import refold
from tests.postgres import PASSWORD
from tests.support import calling, scripted


def test_a_log_moves_to_postgresql_and_back_and_its_runs_and_anchors_go_on(
    location, postgres_url, tmp_path
):
    pay = tool(lambda: "paid", name="pay", approval=True)
    agent = scripted(calling("pay"), calling("pay"), "Done.", tools=[pay])
    with Runtime(location) as rt:
        result = rt.run(agent, "Go", thread="ann")
        assert "still in use" in refold("copy", location, postgres_url, status=2).err
    anchor = tmp_path / "anchor"
    anchor.write_text(refold("anchor", "--log", location).out)

    for source, target in ((location, postgres_url), (postgres_url, str(tmp_path / "back"))):
        assert PASSWORD not in refold("copy", source, target).out
        with Runtime(target, [agent]) as rt:
            rt.approve(result.pending[0].id, by="bo")
            result = rt.get(result.run_id).wait()
        refold("verify", "--log", target, "--anchor", str(anchor))
        refold("replay", "--log", target, "--all")
    assert result.output == "Done."
