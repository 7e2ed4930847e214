import pytest

from tests.compatibility.home import RECORDS, unpack, using


@pytest.fixture(params=sorted(RECORDS.iterdir()), ids=lambda path: path.name)
def record(request):
    return request.param


@pytest.fixture
def then(record, tmp_path):
    """Puts a copy of the recorded home in use, and gives what each command printed back then."""
    printed = unpack(record, tmp_path)
    with using(tmp_path):
        yield printed
