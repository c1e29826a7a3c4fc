from tests.test_public_names import TRAINER_MODULES, pinned, surface


def test_the_surface_is_as_pinned():
    assert sorted(surface(TRAINER_MODULES)) == pinned(TRAINER_MODULES)
