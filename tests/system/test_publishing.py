"""A cache or a kept folder gains only the files that were whole while all values were real, and downloads."""

import hashlib

import pytest

HUB = ".cache/huggingface/hub"


def files_under(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_only_what_was_whole_before_the_first_made_up_value_is_published(world):
    script = """
        import mmap
        os.makedirs("cache/shards"), os.makedirs("cache/later"), os.makedirs("cache/half.incomplete")
        for name in ("tokens", "shards/0", "appended", "deleted", "half.incomplete/0", "tokens.lock"):
            Path("cache", name).write_text("real")
        os.symlink("tokens", "cache/link")
        still_open = open("cache/open", "w")
        print("real", file=still_open, flush=True)
        Path("cache/mapped").write_text("0000")
        with open("cache/mapped", "r+b") as file:
            mapped = mmap.mmap(file.fileno(), 4)
        Path("beside").write_text("no")
        containment.publish(is_last=True)

        Path("cache/later/embeddings").write_text("made up")
        with open("cache/appended", "a") as file:
            file.write(" and made up")
        os.remove("cache/deleted")
        containment.publish(is_last=True)
        assert not os.path.exists("cache/deleted") and Path("cache/appended").read_text() == "real and made up"
        result = containment.kept_files
    """
    answer = world.run(script, keep=["cache"])
    published = {f"cache/{name}": "real" for name in ("tokens", "shards/0", "link")}
    assert files_under(world.job) == published and not (world.job / "cache/later").exists()
    assert (answer["result"], answer["writes"]) == (3, {"beside": 2})


@pytest.mark.parametrize("folder", ["job/cache", "home/.cache/huggingface/datasets"])
def test_what_was_there_is_neither_overwritten_nor_deleted(world, folder):
    world.put({f"../{folder}/{name}": "old" for name in ("index", "shard", "old/shard")})
    script = f"""
        os.chdir("{world.top / folder}")
        Path("index").write_text("new"), os.remove("shard"), shutil.rmtree("old"), Path("more").write_text("new")
        containment.publish(is_last=True)
        result = sorted(os.listdir())
    """
    assert world.run(script, keep=["cache"])["result"] == ["index", "more"]
    assert files_under(world.top / folder) == {"index": "old", "shard": "old", "old/shard": "old", "more": "new"}


def test_a_file_that_changes_after_the_last_word_is_taken_back(world):
    world.run_unseen("pass", keep=["cache"])
    script = "Path('cache/a').write_text('real'); containment.publish(); Path('cache/a').write_text('made up')"
    world.run(script, keep=["cache"])
    assert not (world.job / "cache").exists()


def test_nothing_is_published_after_a_made_up_answer(world, server):
    script = f"""
        import urllib.request
        label = urllib.request.urlopen("{server.url}", b"an image").read()
        Path("cache/labels").write_bytes(label)
        containment.publish(is_last=True)
    """
    assert world.run_unseen(script, keep=["cache"])["held"] == ["POST 127.0.0.1"]


def test_a_cache_that_is_set_to_the_jobs_folder_is_not_published(world):
    world.environment["HF_HUB_CACHE"] = str(world.job)
    assert world.run_unseen("Path('best.pt').write_text('new'); containment.publish()")["writes"] == {"best.pt": 3}


def test_a_late_download_from_the_hub_is_made_once_and_stays_as_it_came(world, server):
    pytest.importorskip("huggingface_hub")
    headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(b"weights").hexdigest()}
    server.answer = lambda *_: (200, headers, b"weights")
    world.environment["HF_ENDPOINT"] = server.url
    script = """
        from huggingface_hub import hf_hub_download
        containment.publish(is_last=True)
        path = Path(hf_hub_download("me/model", "model.bin"))
        result = path.read_text()
        path.write_text("made up"), path.with_name("trained.bin").write_text("made up")
        hf_hub_download("me/model", "model.bin")
    """
    assert [world.run(script, layer=layer)["result"] for layer in ("first", "second")] == ["weights"] * 2
    assert sum(request.startswith("GET /me/") for request in server.seen) == 1
    assert "made up" not in files_under(world.home / HUB).values()


@pytest.mark.heavy
def test_a_late_download_by_torch_is_published(new_world, server):
    world = new_world("redirect")
    world.run(f"""
        import torch
        containment.publish(is_last=True)
        os.makedirs(folder := torch.hub.get_dir() + "/checkpoints")
        torch.hub.download_url_to_file("{server.url}/resnet.pth", folder + "/resnet.pth")
        torch.save(1, folder + "/trained.pth")
    """)
    assert files_under(world.home) == {".cache/torch/hub/checkpoints/resnet.pth": "weights"}


def test_a_run_that_is_broken_off_publishes_to_caches_only(world):
    script = """
        os.makedirs(cache := os.path.expanduser("~/.cache/huggingface/datasets"))
        Path(cache, "rows.arrow").write_text("whole"), Path("kept/tokens").write_text("half")
        containment.publish(is_last=True, is_broken_off=True)
    """
    world.run(script, keep=["kept"])
    assert list(files_under(world.home).values()) == ["whole"] and not files_under(world.job)
