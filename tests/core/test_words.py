"""Words are found in any script."""

import unicodedata

import pytest

from steadycrew.core.words import find_word, search_by_words

TEXTS = [
    "用户每天早上喝咖啡",
    "他住在东京",
    "犬より猫が好きです",
    "コーヒーは飲みません",
    "ฉันชอบดื่มกาแฟตอนเช้า",
    "บ้านอยู่เชียงใหม่",
    "나는 커피를 마신다",
    "मुझे किताब पसंद है",
    "Réservé à la RÉCEPTION",
    "Wohnt in der Hauptstraße",
    "Lives in İstanbul and Łódź",
    "Живёт в Москве",
    "أحب القَهْوَة",
    "favourite_tea: 用Python写",
    "a steam engine",
]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("我喜欢什么咖啡？", [0]),
        ("东京", [1]),
        ("北京", []),
        ("猫", [2]),
        ("他的猫叫什么", [2]),
        ("东京的天气", [1]),
        ("猫の名前は", [2]),
        ("ｺｰﾋｰをください", [3]),
        ("ขอกาแฟหนึ่งแก้ว", [4]),
        ("커피가 좋아", [6]),
        ("किताब", [7]),
        ("कुत्ता", []),
        ("reception", [8]),
        (unicodedata.normalize("NFD", "réception"), [8]),
        ("STRASSE", [9]),
        ("istanbul", [10]),
        ("lodz", [10]),
        ("живет", [11]),
        ("قهوة", [12]),
        ("ｐｙｔｈｏｎ", [13]),
        ("tea", [13]),
        ("tea, steam or engine", [14, 13]),
        ("?!", []),
    ],
)
def test_a_search_finds_the_texts_that_share_a_word_and_no_others(query, expected):
    assert search_by_words(range(len(TEXTS)), query, TEXTS.__getitem__) == expected


@pytest.mark.parametrize(
    ("word", "text", "expected"),
    [
        ("approved", "Disapproved, then _APPROVED_.", ["APPROVED"]),
        ("одобрено", "неодобрено, Одобрено", ["Одобрено"]),
        ("validé", "invalidé validée valide VALIDÉ", ["VALIDÉ"]),
        ("urgent", "\u26a0\ufe0fURGENT\ufe0f", ["URGENT"]),
        ("caf", "café", []),
        ("café", "un cafe\u0301 noir", ["cafe\u0301"]),
        ("straße", "STRASSE", ["STRASSE"]),
        ("कम", "कमी कम", ["कम"]),
        ("批准", "已经批准了", ["批准"]),
        ("ok", "这个OK吗", ["OK"]),
        ("승인", "승인합니다", ["승인"]),
        ("ລັບ", "ຄວາມລັບຂອງ", ["ລັບ"]),
    ],
)
def test_a_whole_word_is_not_found_inside_another(word, text, expected):
    assert [text[start:end] for start, end in find_word(word, text)] == expected
