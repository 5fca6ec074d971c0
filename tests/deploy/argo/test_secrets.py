from support import flows

from .kubelets import Processes


def test_a_secret_in_an_artifact_stays_hidden_in_a_later_pod(project, argo):
    argo.space.create("v1", "Secret", "login", stringData={"WORD": "hunter2"})
    decorator = "secrets(sources=['kubernetes.login'])"
    project.flow(flows.single("self.word = os.environ['WORD']", decorator, then="print('it is', self.word)"))
    argo.create()
    logs = project.tool("logs", argo.play(argo.trigger(), Processes))
    assert "it is ***" in logs.stdout and "hunter2" not in argo.log
    assert "by Argo" in project.tool("show", "F").stdout
