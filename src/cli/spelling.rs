//! The flags behind the settings that the library's messages name.

use crate::common::setting::Setting;

pub(super) fn flag(setting: Setting) -> &'static str {
    match setting {
        Setting::AllowRequantize => "--allow-requantize",
        Setting::BaseModel => "--base-model",
        Setting::Calibrate => "--calibrate",
        Setting::CalibrationTokens => "--calibration-tokens",
        Setting::Context => "-c",
        Setting::DropExtraTokens => "--drop-extra-tokens",
        Setting::EmbeddingType => "--token-embedding-type",
        Setting::ForArcLight => "--runtime arclight",
        Setting::Force => "--force",
        Setting::Imatrix => "--imatrix",
        Setting::KeepChannels => "--keep-channels",
        Setting::LeaveOutput => "--leave-output-tensor",
        Setting::Lora => "--lora",
        Setting::MaxQueue => "--max-queue",
        Setting::MaxWait => "--max-wait",
        Setting::MergeAnyway => "`ggmill merge --force`",
        Setting::Origins => "--cors-origins",
        Setting::OutputType => "--output-tensor-type",
        Setting::PlainLayout => "`ggmill repack --layout plain`",
        Setting::PreTokenizer => "--pre-tokenizer",
        Setting::Pure => "--pure",
        Setting::RemoveKey => "--remove",
        Setting::Requantize => "`ggmill quantize --allow-requantize`",
        Setting::Strict => "--strict",
        Setting::TemplateFile => "--chat-template-file",
        Setting::TensorType => "--tensor-type",
    }
}
