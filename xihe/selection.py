"""The flags that choose saved weights to use: a role, or a role with an adapter."""

from dataclasses import dataclass
from pathlib import Path

from xihe.adapters.stored import Method, StoredAdapter, find_adapter
from xihe.checkpoint import Checkpoint, ModelOptions, find_model
from xihe.cli import option
from xihe.errors import UserError

Saved = Checkpoint | StoredAdapter


@dataclass(kw_only=True)
class AdapterChoice(ModelOptions):
    peft_method: Method | None = option(None, "add an adapter that was trained by this method")
    adapter_name: str | None = option(None, "which one; needed only when the method has several")
    adapter_path: Path | None = option(None, "or add the adapter at this path")

    def adapter(self, role: str | None) -> StoredAdapter | None:
        if self.adapter_path:  # the file says what it is
            return StoredAdapter(self.adapter_path, self.save_dir, self.model_name, role)
        if self.peft_method:
            name = find_model(self.save_dir, self.model_name)
            path = find_adapter(self.save_dir, name, self.peft_method, self.adapter_name)
            return StoredAdapter(path, self.save_dir, name, role)
        if self.adapter_name:
            raise UserError("--adapter_name needs --peft_method, such as --peft_method lora")
        return None


@dataclass(kw_only=True)
class RoleOptions(AdapterChoice):
    role: str | None = option(None, "Base, CPT, Instruct, ... (default: the adapter's base, Instruct, or the only one)")

    def checkpoint(self) -> Saved:
        return self.adapter(self.role) or Checkpoint.find(self.save_dir, self.model_name, self.role)
