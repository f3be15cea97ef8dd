"""Saving and loading."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import inspect
import json
import struct
import types
import uuid
import zoneinfo
from dataclasses import replace
from pathlib import Path

import format_1_results
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from reference import gaussian

import jaxcur
from jaxcur import apps, nn, sketch
from jaxcur.io.schema import SCHEMAS, Schema

VERSION_1 = Path(__file__).with_name("format_1.safetensors")
VERSION_2 = VERSION_1.with_stem("format_2")
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
PUBLIC_CLASSES = [
    cls
    for module in (jaxcur, nn, apps, sketch)
    for cls in (getattr(module, name) for name in module.__all__)
    if inspect.isclass(cls) and not inspect.isabstract(cls) and not issubclass(cls, enum.Enum)
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.fixture
def reloaded(path):
    def save_and_load(tree):
        jaxcur.save(path, tree)
        return jaxcur.load(path)

    return save_and_load


def one_of_everything():
    """What `format_1.safetensors` holds. It must open in every later version."""
    x, i = jnp.arange(6.0).reshape(2, 3), jnp.arange(2)
    matrix, factors = nn.CURMatrix(x, x + 1, x + 2), jaxcur.Factors(x, x + 1, x + 2)
    return {
        "results": (
            jaxcur.CUR(x, x + 1, i, i + 1, i > 0, i < 1, factors, jaxcur.Info(x, i, i + 1, i + 2)),
            jaxcur.Interpolative(None, x, x + 1, None, i, jaxcur.Info(x, i, i + 1, i + 2, x + 1)),
            jaxcur.Selection(i, x, i > 0, i + 1),
        ),
        "layers": [
            nn.CURLinear(matrix, None),
            nn.CUREmbedding(matrix),
            nn.CURLoRA(x, matrix),
            nn.KVCache(matrix, matrix, i > 0),
            nn.SoftSelector(x),
            nn.LowRankPenalty([(i, i + 1)], i, 2, 20),
            nn.Moments(x, x + 1, x + 2, x + 3),
            nn.Pruned(i, x, x + 1, x + 2, i + 1),
        ],
        "arrays": {
            0: jnp.bfloat16(x),
            1: x * 1j,
            2: x[0, 1],
            3: x[:0],
            4: np.arange(6.0)[::-2] / 3,
        },
    }


def assert_identical(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.mark.quick
def test_results_and_arrays_round_trip_bit_for_bit(tmp_path, path, reloaded):
    tree = [one_of_everything(), gaussian(4, 3).T, np.float32([np.nan, -0.0])]
    tree.append(nn.TokenCache(*jnp.ones((2, 3, 2, 4)), jnp.zeros((3, 2))))
    loaded, key, *values = reloaded([tree, jax.random.key(7), "text", 2.5])
    assert_identical(loaded, tree)
    assert key == jax.random.key(7)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert values == ["text", 2.5]


@pytest.mark.quick
def test_the_schema_lists_every_field_of_every_public_class():
    """If this fails, see jaxcur/io/schema.py for how to rename, add or drop a field."""
    declared = {cls: {field.name for field in dataclasses.fields(cls)} for cls in PUBLIC_CLASSES}
    assert {schema.cls: set(schema.fields.values()) for schema in SCHEMAS.values()} == declared


@pytest.mark.parametrize("cls", PUBLIC_CLASSES)
def test_every_public_class_round_trips(cls, reloaded):
    fields = {
        field.name: i + 1 if field.metadata.get("static") else np.full(2, i, np.float32)
        for i, field in enumerate(dataclasses.fields(cls))
    }
    loaded = reloaded(cls(**fields))
    assert type(loaded) is cls
    np.testing.assert_equal(jax.device_get(vars(loaded)), fields)


def test_a_file_survives_renamed_added_and_dropped_fields(path, monkeypatch):
    jaxcur.save(path, jaxcur.Factors(1, 2, 3))
    later = dataclasses.make_dataclass("Later", ["basis", "product", ("note", str, "default")])
    schema = Schema(
        "Later",
        "left product note",
        renamed={"left": "basis"},
        added={"product": lambda fields: fields["core"] * fields["right"]},
        dropped="core right",
    )
    monkeypatch.setattr(jaxcur, "Later", later, raising=False)
    monkeypatch.setitem(SCHEMAS, "Factors", schema)
    assert jaxcur.load(path) == later(1, 6, "default")

    jaxcur.save(path, later(4, 5, "new"))
    assert jaxcur.load(path) == later(4, 5, "new")
    monkeypatch.undo()
    with pytest.raises(ValueError, match="Upgrade jaxcur, whose Factors lacks"):
        jaxcur.load(path)


@pytest.mark.quick
def test_format_1_opens():
    assert_identical(jaxcur.load(VERSION_1), one_of_everything())


@pytest.mark.parametrize("name", format_1_results.USES)
def test_format_1_results_give_the_values_that_they_gave(name, reloaded):
    pairs = [
        pair for pair in jaxcur.load(format_1_results.PATH) if SCHEMAS[name].describes(pair[0])
    ]
    assert pairs
    for result, expected in pairs + reloaded(pairs):
        found = format_1_results.USES[name](result)
        for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4)


def sparse_and_labelled():
    """What `format_1_sparse_labelled.safetensors` holds."""
    A = np.array([[0, 1.5, 0], [2, 0, 1 / 3]])
    labels = [
        pd.date_range("2020-03-01", periods=2, tz="Europe/Paris"),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.to_timedelta([1, 2], "s"),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)]),
        [datetime.date(2020, 1, 1), 2.5],
    ]
    base = one_of_everything()["results"][0]
    named = [replace(base, row_labels=tuple(rows), col_labels=("é", "$")) for rows in labels]
    matrices = scipy.sparse.csr_array(A), scipy.sparse.csr_matrix(A * 1j), BCOO.fromdense(A)
    return named, matrices


def test_sparse_matrices_and_labels_open_in_both_formats(tmp_path):
    jaxcur.save(tmp_path / "file", sparse_and_labelled())
    for path in tmp_path / "file", VERSION_1.with_stem("format_1_sparse_labelled"):
        (named, matrices), (expected_named, expected) = jaxcur.load(path), sparse_and_labelled()
        assert_identical([named, matrices[2]], [expected_named, expected[2]])
        assert repr([d.row_labels for d in named]) == repr([d.row_labels for d in expected_named])
        for found, matrix in zip(matrices[:2], expected[:2], strict=True):
            assert type(found) is type(matrix)
            assert_identical(found.toarray(), matrix.toarray())


def test_real_results_work_after_loading(reloaded):
    A = gaussian(12, 8)
    inputs = scipy.sparse.coo_array(A), pd.DataFrame(A), jnp.bfloat16(np.stack([A, -A]))
    results = [jaxcur.from_indices(given, [0, 3], [1, 2]) for given in inputs]
    results.append(results[0].T)
    loaded = reloaded(results)
    assert_identical([(d.U, d.factors) for d in loaded], [(d.U, d.factors) for d in results])

    A = format_1_results.A
    stream = jaxcur.Stream.init(A.shape, 2).update(A[:6])
    fitted = apps.kmeans(A, 2), apps.OnlinePCA.init(8, 1, 1, norm=1)
    resumed, refitted = reloaded([stream, fitted])
    assert_identical(refitted, fitted)
    assert_identical(resumed.update(A[6:]).finalize(), stream.update(A[6:]).finalize())


@pytest.mark.parametrize("kind", [c for c in PUBLIC_CLASSES if issubclass(c, sketch.Embedding)])
def test_a_margin_projection_keeps_its_embedding(kind, reloaded):
    projection = apps.svm_projection(6, 3, jax.random.key(1), kind=kind())
    loaded = reloaded(projection)
    assert jax.tree.structure(loaded) == jax.tree.structure(projection)
    assert loaded.key == projection.key


def test_a_report_prints_as_it_did(reloaded):
    layer = nn.LayerReport("dense", "factored", 90, 40, 0.25, np.arange(3), "a note")
    report = nn.Report({"dense": layer}, 90, 40, None)
    assert repr(reloaded(report)) == repr(report)


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format_round_trips(layout, flavour, reloaded):
    make = getattr(scipy.sparse, f"{layout}_{flavour}")
    for A in np.array([[0, 2**40 + 1, 0], [2, 0, 3]]), np.zeros((2, 1), np.complex64):
        for matrix in make(A), make(A).T:
            loaded = reloaded(matrix)
            assert (type(loaded), loaded.nnz) == (type(matrix), matrix.nnz)
            assert_identical(loaded.toarray(), matrix.toarray())


def plain_values():
    """What `format_2.safetensors` holds. It must open in every later version."""
    ambiguous = datetime.datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=1)
    offset = datetime.timezone(datetime.timedelta(hours=-3), "ART")
    labels = [
        *(None, True, 2**80, -0.0, float("inf"), 1 - 2j, "\ud83d\ude00", b"a\0", (1, ("a", b"b"))),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7), jaxcur.Status.OK),
        *(datetime.date(1, 2, 3), datetime.time(1, 2, 3, 4, offset), datetime.timedelta(-1, 2, 3)),
        *(ambiguous, ambiguous.replace(tzinfo=datetime.UTC), ambiguous.replace(tzinfo=None)),
        *(pd.NaT, pd.NA, pd.Timestamp(ambiguous), pd.Timestamp(1), pd.Timedelta(1)),
        *(pd.Timestamp("1850-01-01", tz=PARIS), pd.Timestamp(np.datetime64("12000-01-01", "s"))),
        *(pd.Period("2020Q1", "Q-MAR"), pd.Interval(pd.Timestamp(0), pd.Timestamp(9), "left")),
        *(np.int64(2**40), np.float32(0.1), np.True_, np.str_("é"), np.bytes_(b"a")),
        *(np.datetime64("2020-01-01T00:00:00.000000001"), np.timedelta64(3, "D")),
    ]
    arrays = [
        *(np.array(["a", "éé"]), np.array([b"ab"]), np.array(["2020-01", "NaT"], "M8[M]")),
        np.ma.MaskedArray([1.0, -999], [False, True], fill_value=-999),
        *(np.ma.MaskedArray([1, 2]), np.ma.MaskedArray(1, True), jnp.full(2, 0.5)),
        *(jnp.ones(2, jnp.int4), jnp.ones(2, jnp.float8_e4m3fn), jax.random.key(1, impl="rbg")),
    ]
    return labels, collections.OrderedDict.fromkeys(labels), arrays


def test_labels_keys_and_unusual_arrays_round_trip(reloaded):
    expected = plain_values()
    for loaded in reloaded(expected), jaxcur.load(VERSION_2):
        assert repr(loaded) == repr(expected)
        assert list(map(type, loaded[0])) == list(map(type, expected[0]))
        assert loaded[2][3].data.tolist() == [1, -999]


def test_signed_nan_big_endian_bcsr_and_frozen_dicts_round_trip(reloaded):
    assert struct.pack("d", reloaded(-float("nan"))) == struct.pack("d", -float("nan"))
    assert reloaded(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]
    matrix = BCSR((np.float32([1, 2]), np.int32([1, 0]), np.int32([0, 1, 2])), shape=(2, 3))
    assert_identical(reloaded(matrix), matrix)
    variables = pytest.importorskip("flax.core").freeze({"params": {"bias": jnp.ones(2)}})
    assert_identical(reloaded(variables), variables)


@pytest.mark.parametrize("library", ["dateutil.tz", "pytz"])
def test_other_libraries_time_zones_keep_their_rules(library, reloaded):
    module = pytest.importorskip(library)
    zone = (module.timezone if library == "pytz" else module.gettz)("Europe/Paris")
    winter, months = pd.Timestamp("2020-01-01", tz=zone), pd.Timedelta(days=180)
    assert (reloaded(winter) + months).isoformat() == (winter + months).isoformat()
    assert reloaded(winter.tz_convert(module.UTC)).isoformat() == "2019-12-31T23:00:00+00:00"


def test_dates_of_climate_calendars_round_trip(reloaded):
    date = pytest.importorskip("cftime").Datetime360Day(2000, 2, 30, 6)
    assert repr(reloaded(date)) == repr(date)


def subclass(base):
    return type("Custom", (base,), {})


class SeasonalZone(datetime.tzinfo):
    def utcoffset(self, moment):
        return moment and datetime.timedelta(hours=moment.month % 2)


def out_of_range_indices():
    matrix = scipy.sparse.csr_array(np.eye(2))
    matrix.indices[0] = 5
    return matrix


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1}, "the set at"),
        (np.ones(2, np.clongdouble), "longdouble"),
        (np.longdouble(1), "longdouble"),
        (scipy.sparse.csr_array(np.eye(2, dtype=np.longdouble)), "longdouble"),
        (np.zeros(2, "i4,f4"), "Its dtype is"),
        (np.zeros(2, jax.dtypes.float0), "Its dtype is"),
        (np.array([None]), "dtype is object"),
        (np.array(["a"], "T"), "Its dtype is"),
        (np.ones(2).view(subclass(np.ndarray)), "plain array"),
        (np.ma.masked, "plain array"),
        (subclass(scipy.sparse.csr_array)(np.eye(2)), "SciPy's own class"),
        (out_of_range_indices(), "ind"),
        (subclass(str)("a"), "plain str"),
        ({enum.IntEnum("Colour", "RED").RED: 1}, "keys.*plain int"),
        (collections.namedtuple("Pair", "a b")(1, 2), "plain tuple"),
        (collections.defaultdict(list), "plain dict"),
        (types.MappingProxyType({}), "plain dict"),
        (subclass(jaxcur.Factors)(1, 2, 3), "the Custom at"),
        (datetime.datetime(2020, 1, 1, tzinfo=SeasonalZone()), "time zone"),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_what_would_not_come_back_is_refused(value, cause, path):
    jaxcur.save(path, "old")
    with pytest.raises(TypeError, match=cause) as caught:
        jaxcur.save(path, {"a": [value]})
    assert "at tree['a'][0]" in str(caught.value)
    assert jaxcur.load(path) == "old"


def test_cycles_and_tracers_are_refused(path):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        jaxcur.save(path, cycle)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jaxcur.save(path, x))(1.0)


def test_a_failed_save_leaves_the_old_file(tmp_path, path, monkeypatch):
    def fill_the_disk(_, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    jaxcur.save(path, [1])
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jaxcur.save(path, [2])
    assert jaxcur.load(path) == [1]
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.quick
def test_a_zeroed_tail_is_refused(path):
    jaxcur.save(path, one_of_everything())
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ValueError, match="do not match its checksum"):
        jaxcur.load(path)


def test_no_flipped_bit_changes_what_is_loaded(path):
    tree = {"a": np.arange(2.0), "b": np.ones(2), "rank": 3}
    jaxcur.save(path, tree)
    intact = path.read_bytes()
    for i in range(len(intact)):
        path.write_bytes(intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :])
        with pytest.raises(ValueError, match=r"damaged|upgrade|not written by"):
            jaxcur.load(path)


def with_tree(version, tree):
    return safetensors.numpy.save({}, {"jaxcur.format": version, "jaxcur.tree": json.dumps(tree)})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSION_1.read_bytes()[:-9], "damaged"),
        (with_tree("1", {"array": ["0", "float32", [2]]}), "damaged"),
        (with_tree("2", {"value": 1}), "checksum"),
        (b"some text", "not a safetensors file"),
        (safetensors.numpy.save({"x": np.ones(1)}), "not written by jaxcur.save"),
        (with_tree("3", {"value": 1}), "format 3: upgrade"),
    ],
    ids=["truncated", "missing array", "missing checksum", "text", "foreign", "newer"],
)
def test_other_files_are_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        jaxcur.load(path)
