import pytest

from plait.training import inputs


@pytest.fixture(scope="session")
def position_limits():
    return {}


@pytest.fixture(autouse=True)
def each_models_position_limit_is_found_once(monkeypatch, position_limits):
    """Finding it runs a tiny model, which takes longer than reading a test's rows does."""
    make_tiny_model, position_limit = inputs.make_tiny_model, inputs.position_limit

    def cached(model, _):
        if (key := model.config.to_json_string()) not in position_limits:
            position_limits[key] = position_limit(model, make_tiny_model(model))
        return position_limits[key]

    monkeypatch.setattr(inputs, "make_tiny_model", lambda model: None)
    monkeypatch.setattr(inputs, "position_limit", cached)
