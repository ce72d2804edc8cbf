"""A valid sample of each input format. The samples refer to the photos of `readers.create_fuzz_lake`."""

import io
import json
import struct
from datetime import datetime

import openpyxl
from PIL import ExifTags, Image

from tests.system.fuzz.mutations import build_zip

SHEET = """Notes of May
path,species,sex,age,count,individual,x,y,w,h,frame_ms,burst,station,remarks
card/IMG_1.JPG,Blue Tindle,F,adult,2,A007,0.1,0.1,0.5,0.5,,b1,pond,"wet, cold"
card/IMG_2.JPG,Amber Pipwick,male,,1,,,,,,,b1,pond,
card/CLIP.MP4,Blue Tindle,,,,,0.2,0.2,0.5,0.5,100,,,
"""
TIMELAPSE = """File,RelativePath,DateTime,Species,Count
IMG_1.JPG,card,2025-05-12 06:10:00,Blue Tindle,1
IMG_2.JPG,card,13-May-2025 06:10:00,Amber Pipwick,2
"""
CHECKLIST = """species,scientific_name,subspecies,genus,family,synonyms,code
Blue Tindle,Avis caerulea,,Avis,Avidae (birds),Tindle;Bluey,BLTI
Amber Pipwick,Avis succinea,minor,,Avidae,,AMPI
"""
DEPLOYMENTS = """deployment_id,station,camera,latitude,longitude,time_zone,start,end,outages,sensitive,problem1_from
d1,pond,A,52.1,5.1,Europe/Amsterdam,2025-05-01,2025-06-01 12:00,2025-05-03 to 2025-05-04,yes,2025-05-30
,wood,B,-33.5,151,,2025-05-01T08:00:00+10:00,,,no,
"""
MEGADETECTOR = {
    "info": {"format_version": "1.4", "detector": "v5"},
    "detection_categories": {"1": "animal", "2": "person"},
    "classification_categories": {"0": "bird"},
    "images": [
        {
            "file": "card/IMG_1.JPG",
            "detections": [{"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.5, 0.5], "classifications": [["0", 1]]}],
        },
        {
            "file": "card/CLIP.MP4",
            "frame_rate": 10,
            "detections": [{"category": "1", "conf": 0.9, "bbox": [0.1, 0.1, 0.5, 0.5], "frame_number": 1}],
        },
        {"file": "card/IMG_2.JPG", "failure": "Failure image access"},
    ],
}
COCO = {
    "info": {"version": 1},
    "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "Blue Tindle", "scientific_name": "Avis caerulea"}],
    "images": [
        {"id": 1, "file_name": "card/IMG_1.JPG", "width": 160, "height": 120, "datetime": "2025-05-12 06:10:00"},
        {"id": 2, "file_name": "card/IMG_2.JPG", "location": "pond", "seq_id": "s"},
        {"id": 3, "file_name": "card/CLIP.MP4", "frame_ms": 100},
    ],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 1, "bbox": [10, 10, 80, 60], "sex": "female", "count": 2},
        {"id": 2, "seq_id": "s", "category_id": 1, "sequence_level_annotation": True, "count": 3},
        {"id": 3, "image_id": 3, "category_id": 1, "bbox_relative": [0.1, 0.1, 0.5, 0.5], "score": 0.5},
    ],
}
_TIMES = "2025-05-12T06:10:00+02:00,2025-05-12T06:11:00+02:00"
_TABLES = {
    "deployments": "deploymentID,locationName,latitude,longitude,deploymentStart,deploymentEnd,cameraID,"
    "deploymentTags\n"
    "dep,marsh,52.1,5.1,2025-05-01T00:00:00+02:00,2025-06-01T00:00:00+02:00,A,bait:none\n",
    "media": "mediaID,deploymentID,timestamp,filePath,filePublic,fileMediatype\n"
    "m1,dep,2025-05-12T06:10:00+02:00,card/IMG_1.JPG,true,image/jpeg\n"
    "m2,dep,2025-05-13T06:10:00+02:00,media/absent.jpg,true,image/jpeg\n",
    "observations": "observationID,deploymentID,mediaID,eventID,eventStart,eventEnd,observationLevel,observationType,"
    "scientificName,count,sex,bboxX,bboxY,bboxWidth,bboxHeight,classificationMethod,observationTags\n"
    f"o1,dep,m1,e1,{_TIMES},media,animal,Avis caerulea,1,female,0.1,0.1,0.5,0.5,human,pose:perched\n"
    f"o2,dep,,e1,{_TIMES},event,animal,Avis caerulea,2,,,,,,human,\n"
    f"o3,dep,,e2,{_TIMES.replace('-12T', '-13T')},event,animal,Avis succinea,1,,,,,,machine,\n",
}
_DESCRIPTOR = {
    "name": "marsh",
    "project": {"title": "Marsh", "captureMethod": ["activityDetection"]},
    "contributors": [{"title": "Station", "role": "contact"}],
    "licenses": [{"name": "CC0-1.0", "scope": "data"}],
    "taxonomic": [{"scientificName": "Avis caerulea", "vernacularNames": {"eng": "Blue Tindle"}}],
    "resources": [
        *({"name": name, "path": f"{name}.csv", "encoding": "utf-8"} for name in _TABLES),
        {"name": "individuals", "data": [{"id": 1}]},
        {"name": "notes", "path": "notes.csv"},
    ],
}
PACKAGE = {"datapackage.json": json.dumps(_DESCRIPTOR)} | {f"{name}.csv": text for name, text in _TABLES.items()}
CUB = {
    "images.txt": "1 card/IMG_1.JPG\n2 card/IMG_2.JPG\n",
    "classes.txt": "1 001.Blue_Tindle\n",
    "image_class_labels.txt": "1 1\n2 1\n",
    "bounding_boxes.txt": "1 10.0 10.0 80.0 60.0\n",
    "train_test_split.txt": "1 1\n2 0\n",
    "parts/parts.txt": "1 beak\n2 left eye\n",
    "parts/part_locs.txt": "1 1 20.0 20.0 1\n1 2 0 0 0\n",
}
XMP = """<?xml version="1.0" encoding="UTF-8"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:lr="http://ns.adobe.com/lightroom/1.0/" xmlns:digiKam="http://www.digikam.org/ns/1.0/">
<lr:hierarchicalSubject><rdf:Bag><rdf:li>Species|Blue Tindle|male</rdf:li><rdf:li>Count|2</rdf:li></rdf:Bag>
</lr:hierarchicalSubject><digiKam:TagsList><rdf:Seq><rdf:li>Sex/female</rdf:li></rdf:Seq></digiKam:TagsList>
</rdf:Description></rdf:RDF></x:xmpmeta>"""
CONFIG = """detector:
  weights: none
encoder: {image_size: 96, weights: null}
visits:
  time_zone: Europe/Amsterdam
schedule:
  nightly_at: '02:00:00'
training:
  parts: [bill, eye]
  pose_weights: {flying: 0.8}
  head:
    kind: gated
"""


def build_workbook():
    book = openpyxl.Workbook()
    book.active.append(["path", "species", "count", "seen"])
    book.active.append(["card/IMG_1.JPG", "Blue Tindle", 2, datetime(2025, 5, 12)])
    book.save(file := io.BytesIO())
    return file.getvalue()


def build_zipped_package():
    return build_zip({f"marsh/{name}": content for name, content in PACKAGE.items()})


def build_tagged_photo():
    """Return a JPEG that consists mostly of EXIF tags, including a Reconyx maker note."""
    exif, tag = Image.Exif(), ExifTags.Base
    exif.update({tag.Make: "RECONYX", tag.Model: "HC500", tag.Orientation: 6, tag.DateTime: "2025:05:12 06:10:00"})
    maker_note = b"\x01\xf1".ljust(0x16, b"\0") + struct.pack(
        "<6H8x30s", 0, 10, 6, 5, 12, 2025, "H5".encode("utf-16-le")
    )
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {
            tag.MakerNote: maker_note,
            tag.DateTimeOriginal: "2025:05:12 06:10:00",
            tag.SubsecTimeOriginal: "25",
            tag.OffsetTimeOriginal: "+02:00",
        }
    )
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG", exif=exif, optimize=True)
    return file.getvalue()
