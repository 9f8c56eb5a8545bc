"""Trackers' tables, as they write them and as people save them."""

import tomllib
from pathlib import Path

import pytest

from apmg_fast.data.cutting.tracks import Selection, read_tracks

CLEAN = "1,7,11,21,10.5,20,1,-1,-1,-1\n2,7,-4,41,10,20,1,-1,-1,-1\n2,8,1,1,9,9,0,-1,-1,-1\n3,9,500,1,9,9,0.4,-1,-1,-1\n"


@pytest.fixture
def read(tmp_path):
    """A text's boxes as (frame, track, left, top, width, height), and its skipped rows."""

    def run(text, columns=None, **selection):
        (tmp_path / "tracks.txt").write_bytes(text.encode())
        boxes, skipped = read_tracks(tmp_path / "tracks.txt", 1, Selection(**selection), columns and columns.split(","))
        return [box[1:7] for row in boxes.values() for box in row], skipped

    return run


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", ", ").replace("1, 7", "1.000e+00, 7.0"),
        "\ufeffTracks of the hall\r\n\r\nFrame,ID,bb_left,bb_top,bb_width,bb_height,conf\r\n"
        + CLEAN.replace("\n", "\r\n\r\n"),
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + CLEAN,
        "# frame id x y w h score a b c\n" + CLEAN.replace(",", " "),
    ],
    ids=["clean", "decimal-commas", "spaces", "savetxt", "title-and-header", "world-coordinates", "commented-header"],
)
def test_track_files_as_people_save_them(read, text):
    assert read(text) == (
        [(1, 7, 11, 21, 10.5, 20), (2, 7, -4, 41, 10, 20), (3, 9, 500, 1, 9, 9)],
        {"rows marked ignore": 1},
    )


@pytest.mark.parametrize(
    "text",
    [
        "frame,track_id,x_center,y_center,width,height\n3,5,53,45,24,48",
        "Frame No.;Track ID;Centre X (px);Centre Y (px);W;H\n3;5;53;45;24;48",
        "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_number\n41,21,65,69,0,0.9,5,person,3",
        ",frame,id,x,y,w,h\n0,3,5,41,21,24,48",
        "id,frame,x1,y1,x2,y2,width,height\n5,3,41,21,65,69,1920,1080",
        "frame,id,y0,x0,y1,x1\n3,5,21,41,69,65",
        "id,video,frame_idx,track_id,top,left,height,width\n99,hall.mp4,3,5,21,41,48,24",
        "frame,id,cx,cy,w,h,x,y\n3,5,53,45,24,48,-4.1,7.3",
    ],
    ids=["centres", "words", "supervision", "pandas", "corners", "from-zero", "row-id", "world-coordinates"],
)
def test_columns_are_found_by_name(read, text):
    assert read(text) == ([(3, 5, 41, 21, 24, 48)], {})


@pytest.mark.parametrize("header", ["", "Spur,Bild,links,oben,rechts,unten,Zeit\n", "id,frame,x,y,w,h,conf\n"])
def test_the_columns_can_be_named(read, header):
    assert read(header + "5,3,41,21,65,69,0.2", "track,frame,left,top,right,bottom,_")[0] == [(3, 5, 41, 21, 24, 48)]
    with pytest.raises(ValueError, match="'rite' is not the name of a column"):
        read(header + "5,3,41,21,65,69,0.2", "track,frame,left,top,rite,bottom")


def test_track_numbers_are_exact_and_unconfirmed_rows_are_counted(read):
    numbers = ["7340032118441345025", "7340032118441345026", "0", "-1", "", "NaN", str(2**64 - 1)]
    boxes, skipped = read("".join(f"1,{number},1,1,9,9,0.9\n" for number in numbers))
    assert [box[1] for box in boxes] == [7340032118441345025, 7340032118441345026, 0]
    assert skipped == {"rows with no confirmed track": 4}


@pytest.mark.parametrize(
    ("text", "person"),
    [
        ("1,1,1,1,9,9,1,1,1\n1,2,1,1,9,9,1,3,1.0", "1"),
        ("1,1,1,1,9,9,0.9,0,-1,-1\n1,2,1,1,9,9,0.8,2,-1,-1", "0"),
        ("1,1,1,1,9,9,0.9,Person\n1,2,1,1,9,9,0.8,car", "person"),
        ("frame,id,x,y,w,h,class_id,conf\n1,1,1,1,9,9,0.0,0.9\n1,2,1,1,9,9,2.0,0.9", "0"),
        ("frame,id,x,y,w,h,cls,label\n1,1,1,1,9,9,0,person\n1,2,1,1,9,9,2,car", "PERSON"),
    ],
)
def test_a_car_is_never_among_the_people_unannounced(read, text, person):
    with pytest.raises(ValueError, match=r"several classes \(.*: 1 rows, .*: 1 rows\).*--class"):
        read(text)
    with pytest.raises(ValueError, match="has no class bike; it has"):
        read(text, classes=["bike"])
    assert read(text, classes=[person]) == ([(1, 1, 1, 1, 9, 9)], {"rows of other classes": 1})


@pytest.mark.parametrize(
    ("tails", "selection", "kept"),
    [
        (["0,1,-1", "0,1,-1"], {}, [1, 2]),
        (["1,1,1", "0,7,1", "1,1,0", "1,1,0.1"], {}, [1, 4]),
        (["1,1,1", "1,1,0", "1,1,0.1"], {"min_visibility": 0.5}, [1]),
        (["1,1,1", "1,1,0"], {"min_visibility": 0}, [1, 2]),
        (["1,1,0", "1,1,0"], {}, [1, 2]),
        (["0.9,0,0", "0.8,0,1"], {}, [1, 2]),  # the ninth is the index of a detection
        (["1,-4.1,0,0", "1,-3.2,1,0"], {}, [1, 2]),  # world coordinates
        (["0.9", "0.5", "0.49", "0"], {"min_confidence": 0.5}, [1, 2]),
    ],
)
def test_confidence_and_visibility(read, tails, selection, kept):
    boxes, skipped = read("".join(f"{n},1,1,1,9,9,{tail}\n" for n, tail in enumerate(tails, 1)), **selection)
    assert [box[0] for box in boxes] == kept and skipped.total() == len(tails) - len(kept)


@pytest.mark.parametrize("selection", [{"min_visibility": 0.5}, {"min_confidence": 0.5}, {"classes": ["0"]}])
def test_a_filter_with_no_column_is_an_error(read, selection):
    with pytest.raises(ValueError, match=r"gives no .*--columns"):
        read("1,1,1,1,9,9,-1,-1,-1,-1", **selection)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,7,x,1,9,9\n" + CLEAN, "line 1: expected"),
        (CLEAN + "4,7,1,1\n", "line 5: expected"),
        (CLEAN + "0,7,1,1,9,9\n", "--first-frame 0"),
        ("1,-1,1,1,9,9,0.9\n", "run a tracker"),
        (CLEAN + "1,7,1,1,9,9\n", "already has a box in frame 1, on line 1"),
        ("1;7;1,234;80;30;90\n", "1,234 may be thousands or a fraction"),
        ("1,7.340032118441345024e+18,1,1,9,9\n", "has been rounded"),
        ("1,7.34003E+18,1,1,9,9\n", "7.34003E.18 has been rounded"),
        ("frame,id,x1,y1,x2,y2\n" + CLEAN, "line 2 has more cells than the header.*--columns"),
        ("frame,id,person_id,x,y,w,h\n1,1,1,1,1,9,9", r"2 \('id'\) and 3 \('person_id'\) could each be the track"),
        ("frame,id,x1,y1,x2,y2,x3,y3,x4,y4\n1,1,1,1,9,4,8,9,0,6", "column 7 is a third point"),
        ("frame,id,x,y,z,t\n1,1,1,1,9,9", "no left with width.*--columns"),
        ("time,id,x,y,w,h\n1,1,1,1,9,9", "known as the frame.*--columns"),
        ("Spur,Bild,links,oben,rechts,unten\n1,1,1,1,9,9", "known as the frame.*--columns"),
        ("1,1,1,1,9,9,0,0.9\n1,2,1,1,9,9,1,0.8", "column 7.*look like classes.*--columns"),
        ("1,1,1,1,9,9,0\n1,2,1,1,9,9,2", "column 7.*look like classes.*--columns"),
    ],
)
def test_bad_track_files_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_no_allowed_version_of_av_lacks_the_display_matrix():
    from packaging.requirements import Requirement

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (av,) = project["optional-dependencies"]["video"]
    assert not Requirement(av).specifier.contains("14.0.1")
