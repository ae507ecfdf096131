"""Check embedding models and rerankers against sentence-transformers and llama.cpp: `make embeddings`.

Usage: embeddings.py [golden] [real]

golden  has the libraries write and run tiny models, saves them for the tests, and runs them in llama.cpp.
real    compares published models in F32.
"""

import io
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy
import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from common import BUILT_IN_TEXT, GGMILL, ROOT, print_header, print_row, run, toy
from families import scatter
from serving import serving_by_peer

GOLDEN = ROOT / "testdata/golden/embeddings"
PROSE = BUILT_IN_TEXT.read_text()
QUERY = "What does the miller grind?"
TEXTS = [
    "The miller doesn't grind wheat on Sundays; it's the 3rd rule (of 12)!",
    "Déjà vu: naïve café, Größe, señor, Ελληνικά, русский язык",
    "日本語のテキスト、中文句子。",
    "Rockets 🚀 and smiles 🙂, \ufb01ne \uff21 x\u00b2\u2026 a\u200bb",
    "  Runs   of\twhite space ",
    "cafe\u0301 한국어 문장 " + "x" * 120,
    " ".join(PROSE[:4000].split()),
]
# llama.cpp's WordPiece differs from BERT's on combining accents, Hangul, and words of over 100 letters.
HARD_TEXT = 5
EMBEDDING_MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "FacebookAI/xlm-roberta-base",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 240}
TINY |= {"max_position_embeddings": 130}


def wordpiece_tokenizer() -> Any:  # noqa: ANN401
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=230, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([PROSE[:4000], *TEXTS[:2], "中文"], trainer)
    return transformers.BertTokenizer(vocab=tokenizer.get_vocab(), model_max_length=120)


def unigram_tokenizer(scratch: Path) -> Any:  # noqa: ANN401
    """Train a Unigram model whose normalizer has a few rules, since the usual table takes 230 KB."""
    (scratch / "rules.tsv").write_text("FB01\t66 69\nFF21\t41\n65 301\tE9\n200B\t20\n9\t20\n")
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE[:4000].splitlines(), *TEXTS[:2]]), model_writer=file, vocab_size=230,
        normalization_rule_tsv=str(scratch / "rules.tsv"), character_coverage=1.0, minloglevel=2,
    )  # fmt: skip
    trained = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    pieces = [(text, 0.0) for text in ["<s>", "<pad>", "</s>", "<unk>"]]
    pieces += [(piece.piece, piece.score) for piece in trained.pieces[3:]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer = normalizers.Precompiled(trained.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=120, **special)


def write_bert(folder: Path, model_type: str, is_reranker: bool, scratch: Path) -> None:
    """Save a tiny random model in F16, which halves its size in the repository."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY, num_labels=1)
    auto = transformers.AutoModelForSequenceClassification if is_reranker else transformers.AutoModel
    model = auto.from_config(config)
    for name, weights in model.named_parameters():
        scatter(name, weights)
        # Larger queries make attention depend on more than the mean of the text.
        weights.mul_(3 if "query" in name else 1)
    model.half().save_pretrained(folder)
    (wordpiece_tokenizer() if model_type == "bert" else unigram_tokenizer(scratch)).save_pretrained(folder)


def write_modules(folder: Path, pooling: str, width: int, dense_widths: list[int]) -> None:
    """Write the files by which sentence-transformers knows a model's steps."""
    steps = [("", "Transformer"), ("1_Pooling", "Pooling")]
    configs: dict[str, object] = {"sentence_bert_config.json": {"max_seq_length": 100}}
    configs["1_Pooling/config.json"] = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False} | {
        f"pooling_mode_{pooling}": True
    }
    for number, (inputs, outputs) in enumerate(zip([width, *dense_widths], dense_widths, strict=False), 2):
        steps.append((f"{number}_Dense", "Dense"))
        (folder / f"{number}_Dense").mkdir(exist_ok=True)
        weight = (torch.randn(outputs, inputs) / inputs**0.5).half()
        save_file({"linear.weight": weight}, folder / f"{number}_Dense/model.safetensors")
        configs[f"{number}_Dense/config.json"] = {
            "in_features": inputs, "out_features": outputs, "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        }  # fmt: skip
    configs["modules.json"] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(steps)
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config))


def write_decoder_files(folder: Path, name: str, scratch: Path) -> None:
    """Write the files that turn the toy of a decoder family into the model `name`. The tests lay them over that toy."""
    source = toy(scratch / "toy", name.split("-")[0], {})
    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    config = json.loads((source / "config.json").read_text())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    if name == "qwen3-embedding":
        end = ("<|endoftext|>", 0)
        tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
        write_modules(folder, "lasttoken", 64, [])
    elif name == "gemma3-embedding":
        ends = [("<s>", 1), ("<|im_end|>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A <|im_end|>", special_tokens=ends)
        config |= {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True}
        write_modules(folder, "mean_tokens", 64, [96, 64])
    else:
        edited = json.loads(tokenizer.to_str())
        for pair in [["y", "es"], ["n", "o"]]:
            edited["model"]["vocab"]["".join(pair)] = len(edited["model"]["vocab"])
            edited["model"]["merges"].append(pair)
        tokenizer = Tokenizer.from_str(json.dumps(edited))
        (folder / "README.md").write_text("# Qwen3-Reranker toy\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))


def prompted_scores(folder: Path, texts: list[str]) -> list[float]:
    """Score texts as the card of Qwen3-Reranker does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    system = 'Judge whether the Document meets the requirements based on the Query and the Instruct provided. Note that the answer can only be "yes" or "no".'  # noqa: E501
    task = "Given a web search query, retrieve relevant passages that answer the query"
    end = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    scores = []
    for text in texts:
        start = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
        ids = tokenizer.encode(f"{start}<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {text}")
        logits = model(torch.tensor([ids[: model.config.max_position_embeddings - len(end)] + end])).logits[0, -1]
        scores.append(float(logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0]))
    return scores


def ours(model: Path, *flags: object) -> dict[str, Any]:
    texts = [word for text in TEXTS for word in ["-p", text]]
    return dict(json.loads(run(GGMILL, "embed", "-q", "-m", model, *texts, "--json", *flags)))


def cosines(found: list[list[float]], expected: list[list[float]]) -> list[float]:
    return list((numpy.array(found) * numpy.array(expected)).sum(1))


def check_embeddings(name: str, source: Path | str, scratch: Path) -> list[list[float]]:
    """Print the lowest cosine with sentence-transformers, in ggmill and in llama.cpp. Return the original's vectors."""
    original = SentenceTransformer(str(source), model_kwargs={"dtype": torch.float32}).float()
    expected = [original.encode(text, normalize_embeddings=True).tolist() for text in TEXTS]
    model = scratch / "F32.gguf"
    run(GGMILL, "convert", "-y", source, "--outtype", "f32", "-o", model)
    limit = original.max_seq_length
    with serving_by_peer(model, "--embeddings", "-ub", 1024, "-b", 1024, "-c", 1024, "-np", 1) as server:
        peer = []
        for text in TEXTS:
            # llama-server refuses a long text, so its own ids are cut as Ollama cuts them.
            ids = server.ok("/tokenize", {"content": text, "add_special": True})["tokens"]
            ids = ids if len(ids) < limit else ids[: min(limit, 511) - 1] + ids[-1:]
            peer.append(server.ok("/v1/embeddings", {"input": ids})["data"][0]["embedding"])
    in_peer = cosines(peer, expected)
    hard = in_peer.pop(HARD_TEXT)
    lowest = min(cosines(ours(model)["embeddings"], expected))
    print_row(name, f"{lowest:.6f}", f"{min(in_peer):.6f}; {hard:.6f} on the hard text")
    return expected


def check_scores(name: str, source: Path | str, scratch: Path) -> list[float]:
    """Print the largest difference from the original's scores, in ggmill and in llama.cpp. Return those scores."""
    if name.startswith("qwen3"):
        expected = without_types = prompted_scores(Path(source), TEXTS)
    else:
        original = CrossEncoder(str(source), activation_fn=torch.nn.Identity(), model_kwargs={"dtype": torch.float32})
        expected = original.predict([(QUERY, text) for text in TEXTS]).tolist()
        pairs = [original.tokenizer(QUERY, text, return_tensors="pt")["input_ids"] for text in TEXTS[:HARD_TEXT]]
        without_types = [float(original.model(ids).logits) for ids in pairs]
    model = scratch / "F32.gguf"
    run(GGMILL, "convert", "-y", source, "--outtype", "f32", "-o", model)
    with serving_by_peer(model, "--reranking", "-ub", 1024, "-b", 1024, "-c", 1024, "-np", 1) as server:
        results = server.ok("/v1/rerank", {"query": QUERY, "documents": TEXTS[:HARD_TEXT]})["results"]
    peer_gaps = [
        max(abs(result["relevance_score"] - scores[result["index"]]) for result in results)
        for scores in [expected, without_types]
    ]
    gap = numpy.abs(numpy.array(ours(model, "--query", QUERY)["scores"]) - expected).max()
    print_row(f"{name}, as a score's difference", f"{gap:.5f}", "{:.5f}; {:.5f} with no token types".format(*peer_gaps))
    return list(expected)


def write_golden(scratch: Path) -> None:
    shutil.rmtree(GOLDEN, ignore_errors=True)
    GOLDEN.mkdir()
    results: dict[str, object] = {"query": QUERY, "texts": TEXTS}
    names = ["bert-embedding", "bert-reranker", "xlm-roberta-embedding", "xlm-roberta-reranker"]
    for name in [*names, "qwen3-embedding", "qwen3-reranker", "gemma3-embedding"]:
        model_type, use = name.rsplit("-", 1)
        folder = GOLDEN / name
        if name in names:
            write_bert(folder, model_type, use == "reranker", scratch)
            if use == "embedding":
                write_modules(folder, "cls_token" if model_type == "bert" else "mean_tokens", 32, [])
        else:
            write_decoder_files(folder, name, scratch)
            folder = shutil.copytree(folder, toy(scratch / name, model_type, {}), dirs_exist_ok=True)
        check = check_scores if use == "reranker" else check_embeddings
        results[name] = numpy.round(check(name, folder, scratch), 5).tolist()
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    (GOLDEN / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    transformers.logging.disable_progress_bar()
    parts = sys.argv[1:] or ["real"]
    print_header("Model", "ggmill", "llama.cpp")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        scratch = Path(folder)
        if "golden" in parts:
            write_golden(scratch)
        if "real" in parts:
            for name in EMBEDDING_MODELS:
                check_embeddings(name, name, scratch)
            check_scores(RERANKER, RERANKER, scratch)


if __name__ == "__main__":
    main()
