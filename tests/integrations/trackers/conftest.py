import mlflow
import pytest
import wandb

from tests.integrations.trackers.stores import MLflowStore, TensorBoardStore, WandbStore


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    """Holds what the trackers share between runs, away from the user's own directories."""
    home = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home))
        yield home
        wandb.teardown()
        mlflow.set_tracking_uri(None)


@pytest.fixture(params=["tensorboard", "wandb", "mlflow-sql", "mlflow-files"])
def store(request, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = {
        "tensorboard": lambda: TensorBoardStore(tmp_path),
        "wandb": lambda: WandbStore(tmp_path),
        "mlflow-sql": lambda: MLflowStore(f"sqlite:///{home}/mlflow.db"),
        "mlflow-files": lambda: MLflowStore((tmp_path / "store").as_uri()),
    }[request.param]()
    yield store
    store.finish()
