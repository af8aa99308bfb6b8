"""What a notebook shows of a store and of its figures."""

from xml.etree import ElementTree

import emberstore as es


def shown(thing):
    table = ElementTree.fromstring(thing._repr_html_())
    return table.findtext("caption"), [[cell.text for cell in row] for row in table.iter("tr")]


def test_a_store_shows_each_table_and_its_share(tmp_path):
    with es.Store(tmp_path / "<a&b>", memory="8MiB") as store:
        assert "no tables" in shown(store)[0]
        store.table("empty", 4, dtype="float16")
        users = store.table("users", 2, capacity=1000, optimizer=es.optim.SGD(1))
        users.lookup(range(4000))
        store.commit(step=1200)
        caption, (header, *rows) = shown(store)
    assert "<a&b>: step 1,200" in caption
    assert caption.endswith("in caches, memory 8.0 MiB, disk_buffer 2.0 MiB")
    empty, users = (dict(zip(header, row, strict=True)) for row in rows)
    assert (empty["dtype"], empty["hit rate"], empty["share"]) == ("float16", "no lookups", "0 B")
    assert (users["rows"], users["cached"], users["share"]) == ("4,000", "1,000 (25%)", "56.6 KiB")
    assert store._repr_html_() is None


def test_a_long_list_is_cut(store):
    for number in range(61):
        store.table(f"t{number}", 1, capacity=None)
    caption, (header, *rows) = shown(store)
    assert "changed since its last commit" in caption
    assert "the first 60 of 61 tables" in caption
    assert (len(rows), rows[0][header.index("capacity")]) == (60, "no bound")
    assert "share" not in header


def test_stats(store):
    table = store.table("t", 2, capacity=10, admission=es.admit.MinCount(2))
    for ids in ([1, 1, 2], [1]):
        table.lookup(ids)
    lines = dict(shown(table.stats())[1])
    assert (lines["rows"], lines["hit rate"]) == ("1, and 1 ids waiting", "33.3%")
