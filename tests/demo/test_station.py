from vsfg_pipeline.demo.station import draw_station


def test_station_is_deterministic_and_parts_lie_inside_boxes(tmp_path):
    first, repeated, other = (
        draw_station(tmp_path / str(index), seed, visits=1, burst=2) for index, seed in enumerate((0, 0, 1))
    )
    contents = [photo.path.read_bytes() for photo in first]
    assert contents == [photo.path.read_bytes() for photo in repeated]
    assert len(set(contents)) == len(contents) - 1
    assert [
        photo.birds for photo, other_photo in zip(first, other, strict=True) if photo.birds == other_photo.birds
    ] == [()] * 3
    for bird in (bird for photo in first for bird in photo.birds):
        x, y, w, h = bird.box
        assert all(x < part_x < x + w and y < part_y < y + h for part_x, part_y in bird.parts.values())
