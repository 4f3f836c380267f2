"""Real clients of the Hub, trackers and S3, against a server of the test's own: reads arrive, and no write does."""

import base64
import hashlib
import io
import json
import socket
import time
import zipfile

import pytest

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["overlay", "redirect"])
def world(request, new_world, server):
    world = new_world(request.param)
    world.environment["URL"] = server.url
    return world


def as_json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def writes_to(server):
    return [request for request in server.seen if not request.startswith(("GET", "HEAD"))]


def test_a_push_to_a_new_repository_of_the_hub(world, server):
    pytest.importorskip("huggingface_hub")
    missing = 404, {"X-Error-Code": "RepoNotFound"}, b""
    server.answer = lambda method, path, body: as_json({"name": "me"}) if "whoami" in path else missing
    world.environment |= {"HF_ENDPOINT": server.url, "HF_TOKEN": "made-up"}
    answer = world.run_unseen("""
        import huggingface_hub as hub

        repo = hub.create_repo("model", exist_ok=True).repo_id
        os.mkdir("out"), Path("out/README.md").write_text("---\\nlicense: mit\\n---\\n")
        job = hub.upload_folder(repo_id=repo, folder_path="out", delete_patterns="*.old", run_as_future=True)
        hub.upload_file(path_or_fileobj=b"x", path_in_repo="best.pt", repo_id=repo)
        hub.create_tag(repo, tag="v1"), hub.create_branch(repo, branch="run", exist_ok=True)
        result = [repo, job.result().oid, hub.list_repo_files(repo)]
        try:
            hub.upload_folder(repo_id=repo, folder_path="missing")
        except ValueError as error:
            assert containment.blame(error) is None
        assert "reads back" in blame_for(hub.hf_hub_download, repo, "best.pt")
    """)
    assert answer["result"] == ["me/model", "0" * 40, []] and not writes_to(server)
    assert {"create_repo model", "a commit to me/model"} <= set(answer["held"])


def test_mlflow_makes_no_run_and_reads_an_earlier_one(world, server):
    pytest.importorskip("mlflow")
    earlier = {"run": {"info": {"run_id": "7" * 32}, "data": {"params": [{"key": "lr", "value": "0.1"}]}}}
    missing = as_json({"error_code": "RESOURCE_DOES_NOT_EXIST"}, 404)
    server.answer = lambda method, path, body: as_json(earlier) if "7" * 32 in path else missing
    answer = world.run_unseen("""
        import mlflow

        mlflow.set_tracking_uri(os.environ["URL"])
        mlflow.set_experiment("new")
        with mlflow.start_run(run_name="mine") as run:
            mlflow.log_params({"lr": 1}), mlflow.log_metric("loss", 1.0, step=1), mlflow.set_tag("a", "b")
            Path("best.pt").write_text("x"), mlflow.log_artifact("best.pt")
            with mlflow.start_run(nested=True):
                result = mlflow.get_run("7" * 32).data.params
        own = mlflow.get_run(run.info.run_id).data
        assert (own.metrics, own.params, blame_for(int, "x")) == ({"loss": 1.0}, {"lr": "1"}, None)
    """)
    assert (
        answer["result"] == {"lr": "0.1"}
        and not writes_to(server)
        and answer["held"] == ["logging to MLflow at 127.0.0.1"]
    )


def test_mlflow_does_without_a_server_that_cannot_be_reached(new_world):
    pytest.importorskip("mlflow")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        world = new_world("redirect")
        world.environment["MLFLOW_TRACKING_URI"] = "http://{}:{}".format(*unused.getsockname())
        answer = world.run_unseen("""
            import mlflow

            mlflow.set_experiment("new")
            with mlflow.start_run():
                mlflow.log_metric("loss", 1.0)
            result = [blame_for(int, "x"), blame_for(mlflow.get_run, "7" * 32)]
        """)
    assert answer["result"][0] is None and "cannot be reached" in answer["result"][1]


def test_wandb_is_off_whatever_it_is_told(world, server):
    pytest.importorskip("wandb")
    world.environment |= {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
    server.answer = lambda *_: as_json({"data": {"viewer": {"id": "1", "entity": "me", "username": "me"}}})
    answer = world.run_unseen("""
        import wandb

        def trial():
            with wandb.init(mode="online", project="a", config={"depth": 1}) as run:
                run.log({"loss": 1.0})
                result.append(dict(run.config))

        result = []
        wandb.login()
        space = {"lr": {"min": 0.001, "max": 0.1}, "depth": {"values": [2, 4]}}
        wandb.agent(wandb.sweep({"method": "random", "parameters": space}, project="a"), trial, count=20)
    """)
    assert answer["result"] == [{"lr": 0.001, "depth": 2}]
    assert answer["held"] == ["wandb.sweep", "wandb.agent", "wandb.init"]
    assert not [body for body in server.bodies if b"mutation" in body]


def test_wandb_reads_an_artifact(world, server):
    pytest.importorskip("wandb")
    world.environment |= {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
    digest = base64.b64encode(hashlib.md5(b"rows").digest()).decode()
    project = {"name": "a", "entityName": "me", "entity": {"name": "me"}, "id": "1", "internalId": "1"}
    collection = {"__typename": "ArtifactSequence", "id": "1", "name": "data", "project": project}
    manifest = {"file": {"directUrl": f"{server.url}/manifest"}}
    files = {"pageInfo": {"hasNextPage": False, "endCursor": None}, "totalCount": 1}
    files["edges"] = [{"node": {"id": "1", "name": "rows.txt", "directUrl": f"{server.url}/rows"}}]
    artifact = dict.fromkeys(("description", "metadata", "updatedAt", "historyStep", "commitHash"))
    artifact |= {"__typename": "Artifact", "id": "QTox", "artifactSequence": collection, "versionIndex": 0}
    artifact |= {"artifactType": {"name": "dataset"}, "state": "COMMITTED", "size": 4, "fileCount": 1, "digest": "d"}
    artifact |= {"ttlDurationSeconds": -2, "ttlIsInherited": False, "tags": [], "aliases": [], "createdAt": "2026"}
    artifact |= {"currentManifest": manifest, "files": files, "digestAlgorithm": "MANIFEST_MD5"}
    member = {"__typename": "ArtifactCollectionMembership", "id": "1", "versionIndex": 0, "aliases": []}
    member |= {"artifactCollection": collection, "artifact": artifact, "files": files, "createdAt": "2026"}
    project = project | {"artifact": artifact, "artifactCollectionMembership": member}
    project["artifactCollection"] = collection | {"artifactMembership": member}
    data = {"viewer": {"id": "1", "entity": "me", "username": "me"}, "serverInfo": {"features": []}}
    data |= {"project": project, "artifact": artifact}
    contents = {"rows.txt": {"digest": digest, "size": 4, "birthArtifactID": "QTox"}}
    listing = {
        "version": 1,
        "storagePolicy": "wandb-storage-policy-v1",
        "storagePolicyConfig": {},
        "contents": contents,
    }
    answers = {"/graphql": as_json({"data": data}), "/manifest": as_json(listing)}
    server.answer = lambda method, path, body: answers.get(path, (200, {}, b"rows"))
    answer = world.run_unseen("""
        import wandb

        run = wandb.init(project="a", entity="me")
        artifact = run.use_artifact("data:v0")
        result = [Path(artifact.download(), "rows.txt").read_text(), blame_for(artifact.delete)]
    """)
    assert answer["result"][0] == "rows" and "held back" in answer["result"][1]
    assert not [body for body in server.bodies if b"mutation" in body]


def test_clearml_makes_no_task_and_reads_a_dataset(world, server):
    pytest.importorskip("clearml")
    world.environment |= dict.fromkeys(("CLEARML_API_HOST", "CLEARML_WEB_HOST", "CLEARML_FILES_HOST"), server.url)
    world.environment |= dict.fromkeys(("CLEARML_API_ACCESS_KEY", "CLEARML_API_SECRET_KEY"), "made-up")
    world.environment["CLEARML_SUPPRESS_UPDATE_MESSAGE"] = "1"
    claims = {"exp": time.time() + 10**6, "api_version": "2.23"}
    token = ".".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") for p in ({}, claims, {}))
    entry = {"relative_path": "rows.txt", "hash": hashlib.sha256(b"rows").hexdigest(), "size": 4}
    entry |= {"parent_dataset_id": "d1", "artifact_name": "data"}
    state = {"id": "d1", "dataset_file_entries": [entry], "dependency_graph": {"d1": []}, "dirty": False}
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        packed.writestr("rows.txt", "rows")
    names = {"state": "state.json", "data": "data.zip"}
    stored = [{"key": key, "type": "custom", "mode": "output", "uri": f"{server.url}/{n}"} for key, n in names.items()]
    task = {"id": "d1", "name": "data", "status": "completed", "system_tags": ["dataset"], "type": "data_processing"}
    task |= {"project": "p1", "execution": {"artifacts": stored}, "runtime": {"version": "1.0.0"}, "hyperparams": {}}
    data = {
        "token": token,
        "task": task,
        "tasks": [task],
        "project": {"id": "p1", "name": "a/.datasets/data"},
        "projects": [],
    }
    meta = {"id": "1", "trx": "1", "result_code": 200, "result_subcode": 0, "result_msg": "OK", "error_stack": ""}
    meta["endpoint"] = {"name": "any", "requested_version": "2.23", "actual_version": "2.23"}
    answers = {"/state.json": as_json(state), "/data.zip": (200, {}, archive.getvalue())}
    server.answer = lambda method, path, body: answers.get(path) or as_json({"meta": meta, "data": data})
    answer = world.run_unseen("""
        sys.path[:] = [path for path in sys.path if "dist-packages" not in path]  # the system's own OpenSSL
        from clearml import Dataset, Task

        task = Task.init("a", "mine", auto_connect_streams=False, auto_resource_monitoring=False)
        result = Path(Dataset.get("d1", alias="rows").get_local_copy(), "rows.txt").read_text()
        task.get_logger().report_scalar("loss", "train", 1.0, 1)
        task.close()
    """)
    calls = {request.rpartition("/")[2] for request in server.seen} - set(names.values())
    assert answer["result"] == "rows" and all(".get_" in call or call == "auth.login" for call in calls)


def test_s3_is_read_and_seems_to_be_written(world, server):
    pytest.importorskip("boto3")
    world.environment |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up")
    world.environment |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    answer = world.run_unseen("""
        import boto3

        s3 = boto3.client("s3", endpoint_url=os.environ["URL"])
        s3.download_file("bucket", "weights", "weights")
        Path("large").write_bytes(bytes(9 * 2**20))
        s3.upload_file("weights", "bucket", "small"), s3.upload_file("large", "bucket", "in-parts")
        s3.delete_object(Bucket="bucket", Key="weights")
        result = Path("weights").read_text()
        assert blame_for(int, "x") is None
        s3.download_file("bucket", "small", "small")
        assert "reads back" in blame_for(int, "x")
    """)
    assert answer["result"] == "weights" and not writes_to(server)
