"""Corpus readers, which produce the train, dev and eval splits and their trials."""

PUBLIC_CORPORA = {
    "librispeech": "bwe.recipe.corpora.librispeech:read_librispeech",
    "voxceleb": "bwe.recipe.corpora.voxceleb:read_voxceleb",
    "sitw": "bwe.recipe.corpora.sitw:read_sitw",
}
EGS = ("demo", "folder", *PUBLIC_CORPORA)
